"""Every threshold that decides what `check` says. A round's verdict is the judge's."""

# A run is inconclusive if at least this share of its rounds is.
UNCLEAR_ROUNDS = 0.5

# --- Conventions ----------------------------------------------------------------------------------

# No convention moves a typical tensor by more than this share of its update.
CONVENTION_SIZE = 0.5

# One is adopted if it shrinks more tensors' gaps by this factor than it widens.
CONVENTION_GAIN = 4.0

# Of a tensor's delta: all that float32 hyperparameters can do to a float64 run.
FLOAT32_SETTINGS = 1e-5
FLOAT32_SETTINGS_ADAPTIVE = 3e-4

# --- The search for causes ------------------------------------------------------------------------

# It may train the clients this often for each round of the trace, and gives up after so many
# rounds in a row without a finding. Those keep a check within 50 times the cost of training.
TRAININGS_PER_ROUND = 20
FRUITLESS_SEARCHES = 2

# What an ensemble's member and the server's half of a round cost, in such trainings.
MEMBER_COST = 1.5
SERVER_COST = 0.1

# How many of the closest single mistakes on the clients are also tried with one on the server.
PAIRED = 2

# A mistake is worth building on if it leaves less than this share of the gap.
HELPS = 0.9

# One that leaves less than this share is put to the judge, whatever else is known of it.
NEARLY_CLOSES = 0.1

# Of the mistakes that leave a gap within this multiple of the smallest, the simplest is preferred.
AS_CLOSE = 1.5

# Two mistakes whose weights lie within so many allowances of each other cannot be told apart.
INDISTINGUISHABLE = 2.0

# Clients' fitted coefficients are reported if they leave less than this share of the gap.
COEFFICIENTS_LEAVE = 0.01

# A client whose coefficient is below this share of the largest may have been left out.
LEFT_OUT = 0.1

# Relative: a fitted number this close to a familiar one, or to the recipe's, is taken for it.
SAME_NUMBER = 1e-4

# A first round that leaps by this share of the weights' own size may have begun elsewhere. Running
# it backwards must then recover a start that leaves this share of the update or of the leap.
LEAP = 0.3
INVERTED = 0.1

# --- Notes ----------------------------------------------------------------------------------------

# Relative. Programs define their reported loss in many ways, so beyond this it only earns a note.
RECORDED_LOSS = 1e-3

# Of a layer's largest output or gradient, between the reference and a live model on one batch.
LAYERS = {"float64": 1e-10, "float32": 1e-4}

# A gradient that is zero on paper is measured against this share of the largest.
SMALL_GRADIENT = 0.01
