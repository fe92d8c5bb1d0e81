"""Frozen records that say what to run. Both backends read them, and they compute nothing."""
