"""Judging whether two runs, or two sets of weights, are the same, and if not, why."""
