"""One command that checks and times hlopass on an accelerator: `python -m benchmarks.gpu`."""
