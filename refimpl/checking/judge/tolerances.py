"""Every threshold that decides whether a round matches. docs/matching.md has the evidence.

An ulp here is the dtype's epsilon, relative to a value.
"""

import numpy as np

FLOAT32_ULP = float(np.finfo(np.float32).eps)

# --- The proof's fixed tolerances -----------------------------------------------------------------

# The largest gap between the two backends, for weights of order 1: free-running in float64,
# and a round at a time, on small models, in float32.
WEIGHTS = {"float64": 1e-12, "float32": 1e-5}

# TFF's clipping takes its norm in float32, whatever the model's dtype.
WEIGHTS_AFTER_CLIPPING = 1e-8

# TFF keeps the loss, and an aggregator's norms, in float32.
METRICS = 1e-5

# Relative. Both backends work out learning rates in float64; other programs, often in float32.
RATES = 1e-12
FLOAT32_RATES = 8 * FLOAT32_ULP

# A rate's tolerance stops shrinking once its schedule has fallen to this share of its first value.
RATE_FLOOR = 0.25

# --- Allowances that follow the update ------------------------------------------------------------

# The error of a stored weight, for each square root of the number of times that it is rounded.
STORAGE_ULPS = 2.0

# Of a tensor's largest delta, in float32. Dividing by a root of squared gradients magnifies errors.
DELTA_ERROR = 1e-4
DELTA_ERROR_ADAPTIVE = 3e-4

# Of the largest delta in any tensor: what is left of a gradient that is zero on paper.
CANCELLATION_ULPS = 8.0

# --- The ensemble ---------------------------------------------------------------------------------

# The errors that members get. They must exceed those of real frameworks several times over, or a
# real run meets a tie that no member does. Larger ones would hide more of a small mistake.
WEIGHT_NOISE_ULPS = 256.0
GRADIENT_NOISE_ULPS = 128.0
BATCH_NORM_NOISE_ULPS = 24.0  # for each square root of the number of values in its sums
OUTPUT_NOISE_ULPS = 2.0
STORED_NOISE_ULPS = 1.0  # of a weight, in its delta
NORM_NOISE_ULPS = 2.0  # of float32, for an aggregator that TFF runs in float32

# Under other masks, only one pair of members in so many gets those errors, which saves their cost.
PAIRS_PER_ROUNDED_PAIR = 4

# A layer's output of more values than this is spared the errors that hardly matter, to save time.
SMALL_OUTPUT = 4096

# (members, standard deviations). Each is the point of Student's t that a normal statistic of a
# correct run passes less than once in a million times.
ENSEMBLE_STAGES = ((8, 18.0), (16, 8.5), (24, 7.0))

# Few members can miss a rare large swing, so only this multiple of a limit ends the tests early.
EARLY_FAILURE = 2.0

# Under Dropout the directions of the tests come from the mean of so many further replays.
CENTRE_REPLAYS = 6

# Without Dropout, so many further replays pick out this share of the weights as the steadiest.
# Rare ties can stretch their update by more than any member's, so they are allowed this much.
STEADINESS_REPLAYS = 2
STEADIEST_SHARE = 0.001
STEADIEST_FLOOR = 2e-3

# So few replays give rough variances. Each is raised by this share of the typical one.
VARIANCE_SHRINKAGE = 0.1

# The search for causes counts no weight as steadier than this share of its tensor's typical one.
SPREAD_FLOOR = 0.02

# No more members are needed if all statistics are within this many.
ORDINARY_DEVIATIONS = 3.0

# A cause is named only if it brings all statistics within this many. Barely passing is not enough.
EXPLAINED_DEVIATIONS = 5.0

# Sizes have a longer tail than a normal distribution, so they may also reach this multiple of the
# largest among the members.
SIZE_MULTIPLE = 2.0

# A mask that no member drew can set off a swing. Such swings have reached 3.7 times a limit.
RARE_SWING = 6.0

# Relative: an error that all of an update shares, as from Adam's correction worked out in float32.
COMMON_ERROR = {"float64": 1e-13, "float32": 1e-4}

# A reversed step moves a weight by twice its update. A fifth more is room for the others.
REVERSAL = 2.4

# A tensor whose gradient is zero on paper moves by rounding alone, whose size varies widely between
# frameworks, so its limits are this many times as wide. It is known by members that scatter by more
# than its update. Masks can do that too, so there the update must also be below this share of
# a typical tensor's.
ROUNDING_ALONE_MULTIPLE = 10.0
ROUNDING_ALONE_UPDATE = 0.05

# A gap may reach this many times as far along the update as across it. Among fewer weights than
# MANY_WEIGHTS, a gap can point anywhere by chance.
ALIGNMENT = 2.0
MANY_WEIGHTS = 50

# An error counts as one that would be caught if it still is with so many deviations against it.
BAD_LUCK_DEVIATIONS = 2.0

# If the update's size varies by less than this share, more members could not make it inconclusive.
CLEARLY_CONCLUSIVE = 0.035

# A typical tensor's gap below this share of what other masks cause suggests that the run drew the
# reference's own.
SAME_MASKS = 0.5

# --- Noise from a known distribution --------------------------------------------------------------

# Every limit follows from these two chances of a false alarm, by a tail bound and the union bound.
# Together they stay below 1 in 1,000 for a run of up to 9,000 rounds.
ROUND_FALSE_ALARMS = 1e-7
RUN_FALSE_ALARMS = 1e-4

# The error of an aggregate that is worked back from an optimizer's slot.
RECOVERY_ULPS = 32.0

# Of the largest product of two suspects: what rounding can leave of one that is 0 on paper.
PRODUCT_ERROR = 1e-14

# The noise's shape is tested only if all else is below this share of its squares.
PURE_NOISE = 1e-2

# So many values of a round are enough to test its shape, and to tell whether noise repeats.
SHAPE_SAMPLE = 2**15
NOISE_SAMPLE = 2**11

# A seed that is used again shows in so many values at an array's start, by a cosine above this.
ARRAY_START = 48
SAME_NOISE = 0.95

# A norm within this share of an adaptive bound may count on either side of it. The second is for
# clients that ties or masks have been seen to vary.
STEADY_NORMS = 0.01
VARYING_NORMS = 1.0
