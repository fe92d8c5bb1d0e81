"""Weights between the layouts of Keras, TFF, PyTorch and Flax.

`sides` says whose layout a set has, and `grouping` divides it into layers. `table` turns one
layer's arrays into a neutral form and back, and `flattening` finds the layers whose inputs PyTorch
numbers otherwise. `conversion` pairs the layers of two sets, and puts these together.
"""
