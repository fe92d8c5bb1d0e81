"""Judges a round whose aggregator draws random numbers, from a distribution that is known.

What the server stepped on, less a replay without noise, is the run's noise. recovery.py finds it,
mechanisms.py says what it should be, audit.py measures it, and evidence.py holds the limits.
"""
