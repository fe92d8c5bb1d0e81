"""The engine against live TFF."""
