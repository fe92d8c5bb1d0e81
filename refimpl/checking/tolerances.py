"""The only tolerances in the project. docs/matching.md gives the reasons and the evidence."""

import numpy as np

FLOAT32_STEP = float(np.finfo(np.float32).eps)

# The largest gap between two correct runs, for weights of order 1: free-running in float64,
# and a round at a time, on small models, in float32.
WEIGHTS = {"float64": 1e-12, "float32": 1e-5}

# TFF's clipping takes its norm in float32, whatever the model's dtype.
WEIGHTS_AFTER_CLIPPING = 1e-8

# A ReLU or a pooling window this close to a tie may go either way on rounding alone.
TIE_MARGIN = {"float64": 1e-9, "float32": 1e-5}

# Relative. TFF keeps the loss, and an aggregator's norms, in float32.
METRICS = 1e-5

# Relative. Both backends work out schedules in float64.
RATES = 1e-12
