"""A whole run: its rounds, what it keeps on disk, and whether it diverged."""
