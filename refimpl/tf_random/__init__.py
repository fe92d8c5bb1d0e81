"""TensorFlow's random numbers, reproduced in NumPy."""
