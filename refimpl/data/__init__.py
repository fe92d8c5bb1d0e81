"""Clients: their examples, where they come from, and how they are batched and sampled."""

from refimpl.data import partition

__all__ = ["partition"]
