"""`check`: replays a recorded run round by round, and names the cause of a mismatch."""
