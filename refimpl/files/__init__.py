"""Weights, models, checkpoints and traces on disk."""
