"""Every number that `NumpyBackend` computes. Start reading at fedavg.py."""
