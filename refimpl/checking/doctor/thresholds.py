"""Every number that decides what `doctor` reports, with its reason."""

# How much is examined

TRIAL_CLIENTS = 30  # a usual cohort, so a trial costs about one round
BATCH_SIZE = 20  # for clients that come unbatched; the default of sample_cohort
BATCHES_FOR_SCALE = 4  # of each client; a wrong scale shows in almost every batch
# Behind a last kernel of zeros, gradients start a step late, and a client may have only one batch.
# So arrays without a gradient get a second trial, of this many steps.
SECOND_TRIAL_STEPS = 8

# What is taken for an image

MIN_IMAGE_SIDE = 8  # the bundled digits' size; a smaller square is more likely a table's row
MAX_IMAGE_CHANNELS = 4  # RGBA
MAX_BYTE = 255  # pixels come as bytes or as fractions

# The scale of inputs

MAX_SCALED_PIXEL = (
    4.0  # scaled pixels end at 1, standardized ones near 3, and raw ones at 16 or more
)
MAX_TWICE_SCALED_PIXEL = 1.001 / MAX_BYTE  # white divided by 255 twice, with room for rounding
# A standardized feature is almost never this far from 0, and a kernel's step changes the output by
# the square of its input.
MAX_FEATURE = 50.0

# A bright background

BRIGHT = 0.95  # of the brightest pixel; scanned paper is not evenly white
DARK = 0.05  # likewise
MIN_BACKGROUND_SHARE = 0.4  # the bundled digits have little background, and it is half of them
MIN_BRIGHT_TO_DARK = 2.0  # with as much black as white, neither is the background

# Labels

ONE_HOT_SUM_TOLERANCE = 0.01  # soft labels are often stored with few digits
POSITIVE_LABEL = 0.5  # a soft label above this counts as yes

# Gradients lost to the clip on probabilities

PROBABILITY_CLIP = 1e-7  # Keras's epsilon
MAX_CLIPPED_SHARE = 0.05  # a trained model is sure and wrong about a few mislabelled examples

# Recognizing a live model's loss, from the change in two float32 losses. Rounding moves that by
# about 1e-7 of the loss, and another kind of loss by much more than 1e-3 of the change.

LOSS_RELATIVE_TOLERANCE = 1e-3
LOSS_ABSOLUTE_TOLERANCE = 1e-6
