"""Every number that decides a verdict or a cause of `diff`, and why it has that value."""

import numpy as np

# Rounding: the line between the verdicts "rounding" and "different".

FLOAT32_ULP = float(np.finfo(np.float32).eps)
# A gap of this many float32 ulps is rounding. A mean over clients in another order costs a few,
# and the mildest fault, a trip through float16, up to 4,096.
ROUNDING_STEPS = 16
ROUNDING = ROUNDING_STEPS * FLOAT32_ULP
# A small value is a sum of larger ones and keeps their error, so its ulps are those of this
# quantile of its array. The maximum would let one huge value excuse all the others.
LARGE_VALUE_QUANTILE = 0.9
# Two float64 sets further apart than this went through float32: two correct runs stay within it.
FLOAT64_ROUNDING = 1e-12

# Scale and precision.

# With fewer distinct magnitudes than this, two arrays can be in proportion by accident.
MIN_VALUES_FOR_SCALE = 6
# Relative. Factors closer than this are one factor; it is 50 times what rounding can do.
SAME_FACTOR = 1e-4
# Relative: one ulp of each narrow type, which is what a cast after a scaling may change.
NARROW_ULPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
# Of one level: how far a quantized value may lie from its grid. float32 alone accounts for 3e-5.
GRID_TOLERANCE = 1e-3

# The search. These can make diff miss a cause, but what it finds is proved on every value.

# Values that stand for an array. Unrelated samples of this size have a cosine of about 0.04.
SAMPLE_SIZE = 512
# No known change of values turns an array further than this cosine, short of zeroing it.
MIN_COSINE = 0.5
# A cast can zero an array. It counts as zeroed if half its values are below this share of the
# expected array's large ones.
NEGLIGIBLE_SHARE = 1e-3
# Cosines equal to this many digits are tied, and the simpler way wins. float32 has seven.
COSINE_DIGITS = 6
# The right rearrangement has a cosine near 1 and so ranks first; the others allow for ties.
REARRANGEMENTS_TRIED = 4
# A 3-D convolution's kernel has 5 axes, in 120 orders. With more, there are too many to try.
MAX_AXES = 5
# Arrays tried as the partner of one that is not in its place, so that the search stays linear.
PARTNERS_TRIED = 3
# Between two arrays' profiles: about as far as quantization to 8 bits moves one.
PROFILE_DISTANCE = 0.01
# Series of layers compared for each place in a file without order. Real models have a handful.
SERIES_TRIED = 64

# Two draws of n values differ in length by about 0.7/√n, and rounding to bfloat16 by 0.002/√n.
SAME_LENGTH = 0.02
# Relative. Lengths this close are of the same values; two draws of 1e8 differ by 1e-4.
SAME_VALUES = 1e-10
# A kernel of more input channels reads no picture, so nobody reverses them.
MAX_COLOUR_CHANNELS = 4

# Initial values. They cannot be reproduced, so these tests are statistical.

# Relative. An initializer's bound or constant is itself rounded to float32.
BOUND_TOLERANCE = 1e-6
# A normal draw is beyond 7 deviations once in 4e11.
NORMAL_REACH = 7
# The deviation of n draws has a relative standard error of 0.7/√n or less. 3/√n is allowed.
SPREAD_TOLERANCE = 3
# Of n uniform draws, one is within 12/n of the bound, except with a chance of e⁻¹².
EDGE_TOLERANCE = 12
# With fewer values, 12/n is so wide that trained arrays pass too.
MIN_VALUES_FOR_EDGE = 200
# Two samples of n values are unrelated below a cosine of 0.1 + 4/√n, which is 4 standard errors
# and a margin. The cap keeps nearly equal arrays of a few values related.
UNRELATED_COSINE = 0.1
UNRELATED_DEVIATIONS = 4
MAX_UNRELATED_COSINE = 0.95
# Rows of an orthogonal matrix that are compared, and how far their products may be from 0 or 1.
ORTHOGONAL_ROWS = 16
ORTHOGONAL_TOLERANCE = 1e-5
# Training moves most values. Below this share, the array was edited and not trained.
MIN_TRAINED_SHARE = 0.25
# A shorter bias fits some initializer by chance.
MIN_VALUES_FOR_DRAWN_BIAS = 10

# Differences without a cause. These choose only the words that describe one.

# "Close once transposed": of 32 values, chance gives a cosine of about 0.18.
CLOSE_COSINE = 0.9
MIN_VALUES_FOR_CLOSE = 32
# If a smaller share of the values differ, their count and place say more than a percentage.
FEW_VALUES_SHARE = 0.1
