"""One reader for each format other than tables."""
