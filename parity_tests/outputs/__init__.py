"""Tests of `compare_outputs`."""
