"""The tests. Those marked `tff` run live TensorFlow Federated."""
