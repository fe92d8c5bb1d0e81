"""Faults planted in weights, and what `diff` makes of them."""
