"""Looks inside live Keras and TFF models, for `doctor` and `probe`."""
