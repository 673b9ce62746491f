"""Forms: equivalent ways to compute a convolution. Nothing here knows a platform.

form.py          `Form`: transforms, then a base lowering, and the NaN guard around them
transforms/      steps that turn a convolution into a simpler one, with data movement around it
lowerings/       the ops that compute what the transforms have left
strategies.py    which mixes of im2col, col2im and Toeplitz blocks are worth trying
candidates.py    families of whole forms, from which each target picks those that it offers
loop_tiling.py   adding tile loops to a form, to bring it within a limit
"""
