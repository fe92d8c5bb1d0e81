"""The one reader of weights: unpack whatever holds them, parse their names, match them to a model.

`refimpl.files.weights` adds paths, and has the functions that the public entry points call.
"""
