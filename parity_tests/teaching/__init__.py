"""`refimpl explain`, the lessons, and summaries of records."""
