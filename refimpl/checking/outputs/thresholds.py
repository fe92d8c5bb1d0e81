"""The numbers that `compare_outputs` decides by. Gaps are shares of the outputs' size."""

# The allowance is this many times the port's own error in float32, which is at least one ulp.
ROUNDING_MARGIN = 8
# Rounding is never taken to explain more than this.
LARGEST_ALLOWANCE = 1e-3
# Agreement says little unless the input moves the outputs by this many allowances.
RESPONSE = 100
# A layer's output this far from all of the port's has no counterpart, if the final outputs agree.
UNRELATED = 0.1
DECISIVE = 5  # a setting is named only if some gap is this many times as large without it
DROPOUT_GAP = 1e-4  # between the values that Dropout kept and the port's, once scaled
SMALLEST_PROBABILITY = 1e-30  # float32 loses digits a little further down
SPARE_VALUES = 4  # a fit proves nothing without this many more values than it has numbers

SAMPLE = 2048  # values of each array that guide the search; a verdict reads them all
CLOSED = 1e-6  # to the search, all smaller gaps are alike
PRICE_OF_A_SETTING = 0.3  # in the logarithm of the gap, so that short explanations come first
FIT_STEPS = 12
# The search ends after so many forward passes, or once they have handled so many values.
FEWEST_PASSES, MOST_PASSES = 80, 1500
MOST_VALUES = 10**9
