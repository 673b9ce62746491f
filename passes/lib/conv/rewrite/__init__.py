"""The planner's contact with the IR: reading a convolution from its module as a task, and replacing it.

read.py         finds the ops of a module, and reads each as a `Task`
neighbours.py   absorbs a pad before an op, or a slice after it, into the op's window
site.py         `ConvSite`: an op with its task, and how to replace it
"""
