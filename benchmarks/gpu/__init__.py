"""The command that checks and times hlopass on an accelerator: `python -m benchmarks.gpu`. In reading order:

__main__.py   the command line, and the loop that runs jobs in worker processes
jobs.py       which jobs there are, and their order
measures.py   what one job does: compile, check and time
networks.py   a network as a workload
reference.py  checking a large convolution by sampling
report.py     the tables
"""
