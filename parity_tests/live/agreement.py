"""Runs two backends on one example and lists where they differ, or why the example cannot tell."""

import dataclasses
import math

import numpy as np

import refimpl as ri
from refimpl.checking.judge import tolerances
from refimpl.descriptions.aggregators import clips
from refimpl.engine.layers import activations, pooling
from refimpl.engine.layers.convolution import convolve
from refimpl.engine.layers.dense import dense

_WOBBLES = 10  # a gap this many times the reference's own wobble is still put down to rounding


@dataclasses.dataclass
class Example:
    recipe: object
    weights: list
    cohorts: list
    evaluates: bool = False  # it costs one more build

    @property
    def clips(self):
        return clips(self.recipe.aggregator)

    @property
    def free_running(self):
        """Where any of TFF's arithmetic is float32, each round starts from TFF's state."""
        return self.recipe.model.dtype == "float64" and not self.clips

    @property
    def tolerance(self):
        least = tolerances.WEIGHTS_AFTER_CLIPPING if self.clips else 0
        return max(least, tolerances.WEIGHTS[self.recipe.model.dtype])


@dataclasses.dataclass
class Round:
    start: ri.State
    result: ri.RoundResult
    updates: list
    evaluation: ri.Evaluation | None


def run(backend, example, starts=None):
    """Every round, and the first one's client updates and evaluation."""
    state, rounds = backend.initialize(example.weights), []
    for index, cohort in enumerate(example.cohorts):
        state = starts[index] if starts else state
        updates = [] if index else list(backend.client_updates(state, cohort))
        evaluation = backend.evaluate(state, cohort) if example.evaluates and not index else None
        rounds.append(Round(state, backend.next(state, cohort), updates, evaluation))
        state = rounds[-1].result.state
    return rounds


def run_reference(example, observed, backend=None):
    starts = None if example.free_running else [each.start for each in observed]
    return run(backend or ri.NumpyBackend(example.recipe), example, starts)


def _quantities(rounds):
    """(name, kind, value) for everything that a backend shows."""
    for number, each in enumerate(rounds):
        result, state = each.result, each.result.state
        arrays = {"weights": state.weights}
        for owner in ("server_optimizer", "base_optimizer"):
            yield f"{number} {owner} steps", "exact", getattr(state, owner).steps
            arrays |= {f"{owner} {k}": v for k, v in getattr(state, owner).slots.items()}
        scores = {**result.metrics, **result.measurements, **state.estimates}
        if each.evaluation:
            for who, metrics in {
                "pooled": each.evaluation.pooled,
                **each.evaluation.clients,
            }.items():
                scores |= {f"evaluation {name} {who}": value for name, value in metrics.items()}
        for update in each.updates:
            arrays[f"delta {update.client}"] = update.delta
            arrays[f"gradient {update.client}"] = update.gradient or ri.Weights({})
            scores |= {f"{name} {update.client}": value for name, value in update.metrics.items()}
            yield f"client {update.client}", "exact", (update.weight, update.dropped)
        for group, weights in arrays.items():
            yield from ((f"{number} {group} {name}", "array", a) for name, a in weights.items())
        for name, value in scores.items():
            yield f"{number} {name}", "exact" if isinstance(value, int) else "metric", value
        yield f"{number} client rate", "rate", result.client_learning_rate or 0.0
        yield f"{number} server rate", "rate", result.server_learning_rate
        yield (
            f"{number} events",
            "exact",
            (result.dropped, result.empty, result.rejected, state.round),
        )


def gaps(expected, observed):
    """For each quantity, its kind and gap. Gaps are absolute for values up to 1, else relative."""
    found = {name: value for name, _, value in _quantities(observed)}
    measured = {}
    for name, kind, value in _quantities(expected):
        other = found.pop(name)
        if kind == "exact":
            gap = 0.0 if value == other else math.inf
        elif np.shape(value) != np.shape(other) or (kind == "array" and value.dtype != other.dtype):
            gap = math.inf
        else:
            scale = max(np.max(np.abs(value)), 1e-3 if kind == "rate" else 1)
            gap = float(np.max(np.abs(value - other)) / scale)
        measured[name] = kind, math.inf if math.isnan(gap) else gap
    assert not found, f"only the second backend reports {list(found)}"
    return measured


def differences(example, expected, observed):
    allowed = {"array": example.tolerance, "metric": tolerances.METRICS, "rate": tolerances.RATES}
    return {
        name: gap
        for name, (kind, gap) in gaps(expected, observed).items()
        if gap > allowed.get(kind, 0)
    }


def excuse(example, observed, found):
    """Why the reference itself says that `found` may be rounding, or None."""
    if any(name.endswith(" rate") for name in found):
        return None
    if _tie_margin(example, observed) < tolerances.TIE_MARGIN[example.recipe.model.dtype]:
        return "near-tie"
    wobble = _own_wobble(example, observed)
    if all(gap <= _WOBBLES * wobble[name] for name, gap in found.items()):
        return "ill-conditioned"
    return None


def _tie_margin(example, observed):
    """How near any ReLU or pooling window came to going the other way. Exact ties have rules."""
    margins = [math.inf]

    def watch(step):
        def function(x, *weights, **settings):
            output, distances = step.function(x, *weights, **settings), []
            if step.function in (activations.relu, activations.bent_relu):
                distances = [x - settings.get("threshold", 0), x - settings.get("ceiling", np.inf)]
            elif step.function is pooling.max_pool:
                taps = settings["windows"].taps.values()
                distances = [output[0][positions] - x[pixels] for positions, pixels in taps]
            margins.extend(np.min(abs(d), where=abs(d) > 0, initial=np.inf) for d in distances)
            return output

        changes = step.function in (activations.relu, activations.bent_relu, pooling.max_pool)
        return dataclasses.replace(step, function=function) if changes else step

    backend = ri.NumpyBackend(example.recipe)
    backend.steps = [watch(step) for step in backend.steps]
    run_reference(example, observed, backend)
    return min(margins)


def _own_wobble(example, observed):
    """How far each quantity moves when the reference's numbers move by one rounding step."""
    rng, step = np.random.default_rng(0), np.finfo(example.recipe.model.dtype).eps

    def nudge(array):
        if array.dtype.kind != "f":
            return array
        return (array * (1 + step * rng.choice([-1, 0, 1], array.shape))).astype(array.dtype)

    def nudge_values(each):
        """Inputs alone cannot disturb a gradient that the engine gets as exactly zero."""

        def function(*arguments, **settings):
            y, backward, gradient = each.function(*arguments, **settings)
            return nudge(y), lambda dy: backward(nudge(dy)), gradient

        summing = each.function in (dense, convolve)  # the others round little, or keep ties exact
        return dataclasses.replace(each, function=function) if summing else each

    def nudge_bounds(aggregator):
        if not isinstance(aggregator, ri.Clipping | ri.Zeroing):
            return aggregator
        norm, factor = aggregator.norm, 1 + tolerances.FLOAT32_STEP * rng.choice([-1, 1])
        if isinstance(norm, ri.AdaptiveNorm):
            norm = dataclasses.replace(norm, multiplier=norm.multiplier * factor)
        else:
            norm *= factor
        return dataclasses.replace(aggregator, norm=norm, inner=nudge_bounds(aggregator.inner))

    plain, wobble = run_reference(example, observed), {}
    for _ in range(8):
        # TFF holds an aggregator's bound in float32, so its rounding step is float32's.
        aggregator = nudge_bounds(example.recipe.aggregator)
        recipe = dataclasses.replace(example.recipe, aggregator=aggregator)
        cohorts = [[[(nudge(x), y) for x, y in client] for client in c] for c in example.cohorts]
        nudged = Example(recipe, list(map(nudge, example.weights)), cohorts, example.evaluates)
        starts = [
            dataclasses.replace(
                each, start=dataclasses.replace(each.start, weights=each.start.weights.map(nudge))
            )
            for each in observed
        ]
        backend = ri.NumpyBackend(recipe)
        backend.steps = [nudge_values(each) for each in backend.steps]
        for name, (_, gap) in gaps(plain, run_reference(nudged, starts, backend)).items():
            wobble[name] = max(gap, wobble.get(name, 0))
    return wobble
