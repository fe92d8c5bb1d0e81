"""The judge: decides whether an observed round is the round that a recipe describes."""
