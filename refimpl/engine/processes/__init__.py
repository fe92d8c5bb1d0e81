"""Trains clients in worker processes, since Python's lock holds small models to one core.

The caller trains clients too, so two cores need one worker. `sharing` decides who trains which,
`pool` is the caller's side of the workers, and `worker` their own. They exchange `parcels`.

A worker only ever saves time. Whatever it cannot be sent, fails at or dies on, the caller does.
"""
