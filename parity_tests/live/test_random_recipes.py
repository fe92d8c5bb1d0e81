"""The main proof: on recipes that Hypothesis draws, live TFF and the engine agree on everything.

A TFF build takes seconds and a round a twentieth of one, so each drawn recipe is built once and
then meets many drawn rates, weights and cohorts.
"""

import collections
import dataclasses
import os
import traceback

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

import refimpl as ri
from parity_tests import strategies
from parity_tests.live import agreement
from refimpl.descriptions.aggregators import unwrap
from refimpl.descriptions.layers import DEFAULT_NAMES

pytestmark = pytest.mark.tff

LONG = os.environ.get("REFIMPL_PROFILE") == "long"
ARCHITECTURES = {"float64": 140, "float32": 60} if LONG else {"float64": 26, "float32": 14}
EXAMPLES = 54 if LONG else 14  # for each architecture


def features(recipe):
    """What a recipe exercises, under the names of the coverage table."""
    guards, centre = unwrap(recipe.aggregator)
    optimizers = {"client": recipe.client_optimizer, "server": recipe.server_optimizer}
    found = {type(part).__name__ for part in (recipe, *recipe.model.layers, *guards)}
    found |= {f"{type(recipe).__name__} {recipe.weighting}", repr(recipe.loss)}
    for side, optimizer in optimizers.items():
        if optimizer:
            momentum = " with momentum" * bool(getattr(optimizer, "momentum", None))
            found.add(f"{side} {type(optimizer).__name__}{momentum}")
            found |= {"PerBatch"} if isinstance(optimizer.learning_rate, ri.PerBatch) else set()
    found |= {f"adaptive {g.name}" for g in guards if isinstance(g.norm, ri.AdaptiveNorm)}
    found |= {"own rule"} if callable(centre) else set()
    return found | ({"gradient clipping"} if getattr(recipe, "gradient_clip_norm", None) else set())


def draw_recipes(dtype, count):
    """`count` recipes of distinct architectures, taking first those that add the most features."""
    drawn = {}

    @settings(max_examples=12 * count, phases=[Phase.generate])
    @given(strategies.recipes(dtype))
    def collect(recipe):
        drawn.setdefault(recipe.model, recipe)

    collect()
    pool, chosen, seen = (
        [(recipe, features(recipe)) for recipe in drawn.values()],
        [],
        collections.Counter(),
    )
    while len(chosen) < count:
        best = max(range(len(pool)), key=lambda i: sum(4.0 ** -seen[f] for f in pool[i][1]))
        recipe, its_features = pool.pop(best)
        chosen.append(recipe)
        seen.update(its_features)
    return chosen


@st.composite
def examples(draw, recipe, hostile, evaluates):
    """`hostile` adds a batch of no rows to every cohort, and sometimes NaN or no clients."""
    recipe, rng = draw(strategies.with_rates(recipe)), np.random.default_rng(draw(strategies.seeds))
    cohorts = []
    for sizes in draw(st.lists(strategies.cohort_sizes, min_size=2, max_size=3)):
        cohort = strategies.random_cohort(recipe, sizes, rng)
        if hostile:
            cohort[0].insert(draw(st.integers(0, 1)), strategies.random_batch(recipe, 0, rng))
            if recipe.model.input_dtype.kind == "f" and draw(strategies.rarely):
                x, y = strategies.random_batch(recipe, 2, rng)
                cohort[-1].append((x * np.nan, y))
            if draw(st.integers(0, 9)) == 9:
                cohort = []
        cohorts.append(cohort)
    return agreement.Example(
        recipe, strategies.random_weights(recipe.model, rng), cohorts, evaluates
    )


@dataclasses.dataclass
class Score:
    outcomes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    largest: dict = dataclasses.field(default_factory=dict)  # feature -> its largest gap


def try_recipe(recipe, index, score):
    import tff_backend as tb

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], print_blob=True)  # small as drawn
    @given(examples(recipe, hostile=index % 3 == 0, evaluates=index % 3 == 1))
    def both_agree(example):
        observed = agreement.run(tb.TffBackend(example.recipe), example)
        expected = agreement.run_reference(example, observed)
        if found := agreement.differences(example, expected, observed):
            excuse = agreement.excuse(example, observed, found)
            assert excuse, f"the backends differ: {found}"
            score.outcomes[excuse] += 1
            return
        score.outcomes["agreed"] += 1
        gap = max(g for kind, g in agreement.gaps(expected, observed).values() if kind == "array")
        for feature in features(recipe):
            # Clipping has a tolerance of its own, which would hide the others' figures.
            if not example.clips or "lipping" in feature.removeprefix("gradient clipping"):
                score.largest[feature] = max(gap, score.largest.get(feature, 0))

    both_agree()


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("dtype", ARCHITECTURES)
def test_the_backends_agree(dtype, half, record_property):
    """In two halves, so that two test workers can share the work."""
    recipes, score = draw_recipes(dtype, ARCHITECTURES[dtype])[half::2], Score()
    failures = []
    for index, recipe in enumerate(recipes):
        try:
            try_recipe(recipe, index, score)
        except Exception:  # an hour's run should not stop at its first finding
            failures.append(traceback.format_exc())
            print(failures[-1])

    total = score.outcomes.total()
    summary = (
        f"{dtype}: {len(recipes)} architectures, {total} live examples, {dict(score.outcomes)}"
    )
    record_property("summary", summary)
    if LONG:
        gaps = ", ".join(f"{name} {gap:.0e}" for name, gap in sorted(score.largest.items()))
        record_property("summary", f"{dtype}, largest gaps: {gaps}")
    assert not failures, "\n".join(failures)
    assert total >= EXAMPLES * len(recipes)
    assert score.outcomes["agreed"] > 0.9 * total, summary


def test_the_drawn_recipes_cover_everything():
    assert sum(ARCHITECTURES.values()) >= 40
    assert 0.9 * sum(ARCHITECTURES.values()) * EXAMPLES >= 500
    seen = set().union(*(features(r) for d, n in ARCHITECTURES.items() for r in draw_recipes(d, n)))
    optimizers = ["SGD", "SGD with momentum", "Adam", "AdamW", "Adagrad", "RMSprop", "Yogi"]
    wanted = {
        *(kind.__name__ for kind in DEFAULT_NAMES),
        *(f"{side} {name}" for side in ("client", "server") for name in optimizers),
        *(
            "FedAvg examples",
            "FedAvg uniform",
            "FedAvg unweighted",
            "FedProx",
            "FedSGD",
            "MimeLite",
        ),
        *("Clipping", "Zeroing", "adaptive clipping", "adaptive zeroing", "own rule"),
        *("PerBatch", "gradient clipping"),
    }
    assert wanted - seen == set()
