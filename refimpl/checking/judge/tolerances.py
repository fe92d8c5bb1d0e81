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

# diff: a gap of this many float32 steps, of a value or of its array's large values, is rounding.
ROUNDING_STEPS = 16

# What follows sizes the allowance for one replayed round. A "step" is the dtype's epsilon.

# Steps of each weight's own size, for each root of the number of times that it is rounded.
STORAGE_STEPS = 2.0

# Of a tensor's largest delta, in float32. Dividing by a root of squared gradients magnifies errors.
DELTA_SHARE = 1e-4
DELTA_SHARE_ADAPTIVE = 3e-4

# Steps of the largest delta in any tensor: what is left of a gradient that is zero on paper.
CANCELLATION_STEPS = 8.0

# Relative: a rate or a schedule that was worked out in float32.
FLOAT32_RATES = 8 * FLOAT32_STEP

# A round that needs more is replayed with its values shaken by so many steps, so many times,
# and may then be off by a multiple of how far that moved it.
SHAKE_STEPS = 2.0
SHAKES = 4
SHAKE_MULTIPLE = 4.0

# If shaking moves every tensor by this share of its update, the round proves nothing.
SWAMPED = 0.05

# Decisions are tried the other way within this share of the layer's largest input.
TIE_SEARCH = {"float64": 1e-12, "float32": 3e-5}

# A gap that flips do not close is inconclusive only near a tie of so many steps, whose flip removes
# this share of the gap's square or whose channel holds the gap. It must also be within a multiple
# of the largest flip, and no more than half of a typical weight's gap may stretch its update.
TIE_STEPS = 8
FLIPS_EXPLAIN = 0.1
FLIP_MULTIPLE = 4.0
ALONG_THE_UPDATE = 0.5

# Of a gap: what a named cause may leave, where ties or clients' old optimizer states blur it.
LEFT_OVER = 0.05

# With Dropout masks unknown, a gap is a mismatch beyond this multiple of what other masks cause.
MASK_MULTIPLE = 4.0

# Relative. A recorded loss further than this from the reference's earns a note.
RECORDED_LOSS = 1e-3

# Of a tensor's delta: all that float32 hyperparameters can do to a float64 run.
FLOAT32_SETTINGS = 1e-5
FLOAT32_SETTINGS_ADAPTIVE = 3e-4

# Of a layer's largest output or gradient, between the reference and a live model on one batch.
LAYERS = {"float64": 1e-10, "float32": 1e-4}

# Of the update: how closely unknown start weights must be recovered by running a round backwards.
INVERTED = 0.1
