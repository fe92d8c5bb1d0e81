"""The course, and one round of FedAvg worked in full by the real engine."""
