"""One round of FedAvg, worked in full by the real engine."""
