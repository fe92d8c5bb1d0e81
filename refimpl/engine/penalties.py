"""The gradient of L1 and L2 weight penalties."""

import numpy as np

from refimpl.engine.layout import Layout
from refimpl.engine.steps import as_keras_holds
from refimpl.weights import Weights


def add(layout: Layout, weights: Weights, gradients: Weights) -> None:
    """g += l1·sign(w) + 2·l2·w, for each trainable array that has a penalty."""
    for parameter in layout.model.parameters:
        if (penalty := parameter.regularizer) and parameter.role == "trainable":
            w, g = weights[parameter.name], gradients[parameter.name]
            if penalty.l1:
                g += as_keras_holds(penalty.l1) * np.sign(w)
            if penalty.l2:
                g += 2 * as_keras_holds(penalty.l2) * w
