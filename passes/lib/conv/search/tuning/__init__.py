"""Choosing a form by timing it on the device, under `tune=True`. `search/choice.py` calls `timed.tune`.

module.py         builds a task as a module of its own, and compiles and times it
stored_names.py   the frozen names of ops and forms in the tuning file
store.py          reads and writes the tuning file
timed.py          looks up or times the candidates, and makes the hosts of a job agree on the winner
"""
