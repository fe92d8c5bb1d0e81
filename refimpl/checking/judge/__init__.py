"""The judge: decides whether an observed round is the round that a recipe describes.

`parity`, `check`, `explain --tff` and the property tests all ask it. Start at verdict.py.
"""
