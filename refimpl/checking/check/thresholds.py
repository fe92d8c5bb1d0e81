"""Every threshold that decides what `check` says. A round's verdict is the judge's."""

# A run is inconclusive if at least this share of its rounds is.
UNCLEAR_ROUNDS = 0.5

# A run leans towards a plain mean if its rounds do by LEANING deviations on average, and together
# by POOLED_LEANING. A round counts for at most MOST_LEANING, so that one swing cannot decide.
LEANING = 3.0
POOLED_LEANING = 5.2
MOST_LEANING = 6.0

# One round, or fewer than this share of them, may fail by a rare mask alone.
FEW_SWINGS = 0.1

# An ExternalModel draws random numbers if two gradients of one batch differ by this share.
RANDOM_GRADIENT = 1e-3

# --- Conventions ----------------------------------------------------------------------------------

# One is adopted if it shrinks more tensors' gaps by this factor than it widens.
CONVENTION_GAIN = 4.0

# Of a tensor's delta: all that float32 hyperparameters can do to a float64 run.
FLOAT32_SETTINGS = 1e-5
FLOAT32_SETTINGS_ADAPTIVE = 3e-4

# --- The search for causes ------------------------------------------------------------------------

# It may train the clients this often for each round of the trace, which keeps a check within 50
# times the cost of training. A tiny run gets LEAST_WORK, which is about half a second's.
TRAININGS = 20
LEAST_WORK = 1e10
SERVER_RESERVE = 10  # further trainings, for questions about the server

# In multiplications: the fixed cost of a step, and the cost of stepping one weight.
STEP_WORK = 2e6
WEIGHT_WORK = 10

MEMBER_COST = 1.5  # of an ensemble's member, in trainings

# It gives up after so many rounds in a row without a finding.
FRUITLESS_SEARCHES = 2

# How many earlier rounds' mean deltas are kept, to replay them under another server.
PAST_ROUNDS = 4

# At most so many mistakes are combined. So many of the closest are also tried with one on the
# server, and so many are kept in memory.
MOST_CAUSES = 3
PAIRED = 2
CANDIDATES_KEPT = 12

# For a model of more weights, the first exact answer is taken, and few are kept in memory.
HUGE = 5_000_000

# Without uploads, so many of the clients that the gap points at are each examined alone.
SUSPECTS = 2

# An answer that fits a coefficient for each client counts as so many numbers.
MANY_NUMBERS = 10

# A fit goes on only while a straight line promises to leave less than this share of the gap. It
# stops when no weight is off by more than CLOSED of its allowance.
PROMISING = 0.95
CLOSED = 0.1

# A mistake is worth building on if it leaves less than this share of the gap.
HELPS = 0.9

# One that leaves less than this share is put to the judge, whatever else is known of it.
NEARLY_CLOSES = 0.1

# One that leaves less than this share does not wait for the other questions.
ALL_BUT_CLOSES = 0.01

# An answer nearly closes the gap too if it leaves fewer than this share of weights wrong.
FEW_LEFT = 0.1

# An exact one may widen the allowances by this factor, or else must leave only this share.
AS_WIDE = 3.0
CLOSES = 1e-3

# Of the mistakes that leave a gap within this multiple of the smallest, the simplest is preferred.
AS_CLOSE = 1.5

# Two mistakes whose weights lie within so many allowances of each other cannot be told apart.
INDISTINGUISHABLE = 2.0

# Clients' fitted coefficients are reported if they leave less than this share of the gap.
COEFFICIENTS_LEAVE = 0.01

# Two sets of coefficients are in proportion if none is off by this share of the largest.
SAME_SHARE = 1e-3

# Weights that lie within so many ulps of earlier ones are those.
UNMOVED_ULPS = 3.0

# An array shows that it is right only if it has moved by so many allowances.
MOVED = 30.0

# Relative: a fitted number this close to a familiar one, or to the recipe's, is taken for it.
SAME_NUMBER = 1e-4

# A first round that leaps by this share of the weights, and of its update, may have begun
# elsewhere. Running it backwards must then recover a start that leaves this share of the update or
# of the leap.
LEAP = 0.3
INVERTED = 0.1

# --- Noise ----------------------------------------------------------------------------------------

# Of the intervals for the noise multiplier and the clipping bound. They are found by so many
# halvings from so many times the measured value, and by so many ever finer grids.
CONFIDENCE = 0.999
HALVINGS = 30
WIDEST_INTERVAL = 1000.0
ZOOMS = 3

# A round's noise is compared with the first round's, and with that of so many before it.
ROUNDS_COMPARED = 32

# Laplace's and the uniform distribution lie further than this from the normal one.
LAPLACE_DISTANCE = 0.05

# A suspect that would add less than this share of the clients' part changes nothing.
NO_EFFECT = 1e-4

# In twice the logarithm of a likelihood: what a fitted number must gain, and the lead that a cause
# must have over any of another kind. The lead is odds of 100 to 1.
NUMBER_COST = 10.0
CLEAR_LEAD = 9.2

# A cause is not named if a mixture of suspects does better than the truth would let it, but for a
# chance of e to the minus this.
FITS_BADLY = 3.0

# An answer may leave the noise's squares so many of their deviations above their mean.
NOISE_LEFT = 3.0

# Noise within this factor of its due variance has no room for a mistake in the clients' part.
AS_DUE = 1.3

# --- Notes ----------------------------------------------------------------------------------------

# A gap is put down to shuffling if it is within this multiple of the spread of so many replays.
SHUFFLES = 4
AS_SHUFFLED = 1.6
SHUFFLED_LEAN = 0.3  # the least cosine between the gap and theirs

# Relative. Programs define their reported loss in many ways, so beyond this it only earns a note.
RECORDED_LOSS = 1e-3

# Of a layer's largest output or gradient, between the reference and a live model on one batch.
LAYERS = {"float64": 1e-10, "float32": 1e-4}

# A gradient that is zero on paper is measured against this share of the largest.
SMALL_GRADIENT = 0.01
