"""Which scaling weights were trained with, where their file does not record it.

Columns are assumed to have been raw, and pixels divided by 255. Another scaling is used only if
the weights predict the labels with it, and hardly do with the assumed one.
"""

from dataclasses import replace

from refimpl.data.chance import chance
from refimpl.data.federation import Federation
from refimpl.data.scaling import DIVIDE_BY_255, fit_scaling, sample
from refimpl.descriptions.initializers import Constant
from refimpl.descriptions.losses import MEAN, Loss
from refimpl.descriptions.model import Model
from refimpl.descriptions.preprocessing import Scaling
from refimpl.descriptions.recipes import FedAvg
from refimpl.engine.backend import NumpyBackend
from refimpl.errors import InputError
from refimpl.weights import Weights

_LEAST_SKILL = 0.1  # random weights can reach less than this by chance
_CLEAR_RATIO = 4  # the wrong scaling leaves little skill; one that is merely worse leaves more


def looks_untrained(model: Model, weights: Weights) -> bool:
    """Whether the arrays that start from a constant, such as biases, all still hold it."""
    unchanged = [
        bool((weights[parameter.name] == parameter.initializer.value).all())
        for parameter in model.parameters
        if isinstance(parameter.initializer, Constant)
    ]
    return bool(unchanged) and all(unchanged)


def scaling_for_weights(
    model: Model, weights: Weights, loss: Loss, raw: Federation, means: tuple[float, ...] | None
) -> tuple[Scaling, list[str]]:
    """The scaling to put under `weights`, and notes that give the reason."""
    fitted = fit_scaling(raw.train)
    assumed = DIVIDE_BY_255 if fitted.pixel_max == 255 else Scaling()
    inputs_only = replace(fitted, label_center=0.0, label_spread=1.0)
    candidates = dict.fromkeys([assumed, Scaling(), inputs_only, fitted])
    if len(candidates) == 1:
        return assumed, []
    shape = raw.shape_for(model.input_shape)
    skills = {
        scaling: _skill(model, weights, loss, raw.prepared(shape, scaling, means))
        for scaling in candidates
    }
    best = max(skills, key=skills.__getitem__)
    override = "--scale and --no-scale override this."
    if skills[best] < _LEAST_SKILL:
        if looks_untrained(model, weights):
            return fitted, [f"The weights look untrained, so the data was scaled; {override}"]
    elif skills[best] > _CLEAR_RATIO * skills[assumed]:
        how = "unscaled" if best == Scaling() else "scaled in this way"
        return best, [f"The weights predict well only on data that is {how}; {override}"]
    if assumed == DIVIDE_BY_255:
        return assumed, ["If the weights were trained on pixels up to 255, pass --no-scale."]
    return assumed, ["The weights' file records no scaling, so none was applied; --scale adds it."]


def _skill(model: Model, weights: Weights, loss: Loss, data: Federation) -> float:
    """1 for a perfect model, and 0 for one that does no better than the best constant output."""
    examples = sample(data.train)
    constant_loss = chance(loss, examples.y).loss
    backend = NumpyBackend(FedAvg(model, loss=replace(loss, reduction=MEAN)), threads=1)
    try:
        found = backend.evaluate(weights, [examples.batches(None)]).pooled["loss"]
    except InputError:  # the labels do not fit the model, which training and doctor will report
        return 0.0
    return max(0.0, float(1 - found / constant_loss)) if constant_loss > 0 else 0.0
