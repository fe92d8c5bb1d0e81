"""Clients: their examples, where they come from, and how they are batched and sampled."""
