"""Faults planted in models and data, and what `doctor` makes of them."""
