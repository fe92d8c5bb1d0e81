"""What users of version 0.1.0 have: its names, its results and its files.

These tests pass on that version too. To break one on purpose, give CHANGELOG.md an upgrade step.
"""
