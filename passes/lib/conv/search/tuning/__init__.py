"""Choosing a form by timing it on the device."""
