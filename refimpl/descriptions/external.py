"""A model that the user's own code differentiates, so that any architecture can be checked."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from refimpl.descriptions.initializers import Constant
from refimpl.descriptions.model import Parameter, Role
from refimpl.errors import InputError, brief, check_choice
from refimpl.text import plural
from refimpl.weight_reading.holders import nesting_of, standard_names, unpack
from refimpl.weights import Weights, WeightsLike


@dataclass(frozen=True)
class BatchResult:
    """What a gradient function returns when it has more to give than gradients.

    `statistics` has the form of `gradients`: the value after this batch of each array that is
    measured and not learned, such as BatchNorm's, and None for the others. `loss` is the batch's
    mean. `examples` is what the batch adds to its client's count, if that is not its rows.
    """

    gradients: Any
    loss: float | None = None
    statistics: Any = None
    examples: int | None = None


class ExternalModel:
    """A model of any architecture, whose gradients come from your own code.

    `gradient(weights, x, y)` gives an array for each of `weights`, or None if it is not trained.
    It gets NumPy arrays in the order, layout and nesting of `weights`, which are also the default
    start. `x` is an array or a mapping of arrays. A model that carries a state from batch to batch
    passes `reset`, which is called before each client. `roles` says of each array whether it is
    "trainable", a "statistic" or "frozen"; by default the first batch's result shows that.

    >>> def gradient(weights, x, y):
    ...     return [2 * x.T @ (x @ weights[0] - y) / len(x)]
    >>> ExternalModel(gradient, [np.zeros(3)])
    <ExternalModel: 1 array, 3 float64 weights>
    """

    layers = ()  # none that refimpl can see

    def __init__(
        self,
        gradient: Callable[[Any, Any, Any], Any],
        weights: WeightsLike,
        *,
        reset: Callable[[], object] | None = None,
        roles: Sequence[Role] | None = None,
    ) -> None:
        for name, function in {"gradient": gradient, "reset": reset or gradient}.items():
            if not callable(function):
                hint = "The call is ExternalModel(gradient, weights)."
                raise InputError(f"ExternalModel({name})", "a function", brief(function), hint)
        where = "ExternalModel(weights)"
        given = unpack(where, weights)
        self.gradient = gradient
        self.reset = reset
        self.weights = Weights(zip(standard_names(given), given.arrays.values(), strict=True)).map(
            np.array
        )
        self.nesting = nesting_of(weights, len(self.weights))
        floats = [array for array in self.weights if array.dtype.kind == "f"]
        if not floats:
            hint = "Pass the model's starting weights, as a list or a mapping."
            raise InputError(where, "floating-point arrays", "none", hint)
        self.dtype = "float64" if all(a.dtype == np.float64 for a in floats) else "float32"
        self.random = False  # whether it gives other gradients on each call, as under Dropout
        self._set_roles(roles)

    def but(self, *, roles: Sequence[Role] | None = None, **facts: Any) -> "ExternalModel":
        """A copy with other `roles`, `dtype` or `random`."""
        other = copy.copy(self)
        vars(other).update(facts)
        if roles:
            other._set_roles(roles)
        return other

    def with_role(self, *roles: str) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.role in roles)

    @property
    def size(self) -> int:
        return sum(parameter.size for parameter in self.parameters)

    @property
    def counters(self) -> Mapping[str, Any]:
        """Its arrays of whole numbers, such as PyTorch's num_batches_tracked. None is trained."""
        return {name: array for name, array in self.weights.items() if array.dtype.kind != "f"}

    def __repr__(self) -> str:
        arrays = plural(len(self.weights), "array")
        return f"<ExternalModel: {arrays}, {self.size:,} {self.dtype} weights>"

    def _set_roles(self, roles: Sequence[Role] | None) -> None:
        where = "ExternalModel(roles)"
        self.roles_known = roles is not None
        if roles is None:
            roles = ["frozen" if n in self.counters else "trainable" for n in self.weights.names]
        if len(roles) != len(self.weights):
            expected = f"{len(self.weights)} roles"
            raise InputError(where, expected, str(len(roles)), "Give one for each array.")
        self.parameters = tuple(
            Parameter(
                name, array.shape, check_choice(where, role, get_args(Role)), Constant(), None
            )
            for (name, array), role in zip(self.weights.items(), roles, strict=True)
        )
