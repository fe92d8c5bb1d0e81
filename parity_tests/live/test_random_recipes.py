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
from refimpl.checking.judge.allowances import partly_float32
from refimpl.descriptions.aggregators import built_in_parts, innermost, is_noisy, users_rule
from refimpl.descriptions.layer_names import DEFAULT_NAMES

pytestmark = pytest.mark.tff

LONG = os.environ.get("REFIMPL_PROFILE") == "long"
ARCHITECTURES = {"float64": 140, "float32": 60} if LONG else {"float64": 26, "float32": 14}
EXAMPLES = 54 if LONG else 14  # for each architecture
# An example that is not within the fixed tolerances, but that the judge finds no fault in, proves
# less. Of each recipe's examples, at most this share may be such.
MOST_DISCARDED = 0.25
IN_FLOAT32 = ("Clipping", "adaptive clipping", "SecureMean", "GaussianDP without noise")


def features(recipe):
    """What a recipe exercises, under the names of the coverage table."""
    guards = [part for part in built_in_parts(recipe.aggregator) if hasattr(part, "norm")]
    optimizers = {"client": recipe.client_optimizer, "server": recipe.server_optimizer}
    found = {
        type(part).__name__
        for part in (recipe, *recipe.model.layers, *built_in_parts(recipe.aggregator))
    }
    found |= {f"{type(recipe).__name__} {recipe.weighting}", repr(recipe.loss)}
    for side, optimizer in optimizers.items():
        if optimizer:
            momentum = " with momentum" * bool(getattr(optimizer, "momentum", None))
            found.add(f"{side} {type(optimizer).__name__}{momentum}")
            if isinstance(optimizer, ri.SGD):
                found |= {f"SGD {n}" for n in ("nesterov", "weight_decay") if getattr(optimizer, n)}
            found |= {"PerBatch"} if isinstance(optimizer.learning_rate, ri.PerBatch) else set()
    found |= {f"adaptive {g.name}" for g in guards if isinstance(g.norm, ri.AdaptiveNorm)}
    if isinstance(last := innermost(recipe.aggregator), ri.GaussianDP | ri.Quantized):
        found.add(f"{type(last).__name__} {'with' if is_noisy(last) else 'without'} noise")
    found |= {"own rule"} if users_rule(recipe.aggregator) else set()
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
    discarded: list = dataclasses.field(default_factory=list)


def try_recipe(recipe, index, score):
    import tff_backend as tb

    outcomes = collections.Counter()

    @settings(max_examples=EXAMPLES, print_blob=True)
    @given(examples(recipe, hostile=index % 3 == 0, evaluates=index % 3 == 1))
    def both_agree(example):
        found = agreement.compare(example, tb.TffBackend(example.recipe))
        assert found.verdict != "mismatch", found.remarks
        if is_noisy(recipe.aggregator) and found.verdict == "consistent":
            outcomes["noisy"] += 1  # the best that such a recipe can do
            return
        outcomes[found.verdict] += 1
        if found.verdict != "match":
            score.discarded.append(f"{index}: {found.verdict}, {found.largest_gap:.1e}")
            return
        clips = recipe.model.dtype == "float64" and partly_float32(recipe)
        for feature in features(recipe):
            # Clipping has a tolerance of its own, which would hide the others' figures.
            if not clips or feature in IN_FLOAT32:
                score.largest[feature] = max(found.largest_gap, score.largest.get(feature, 0))

    both_agree()
    score.outcomes += outcomes
    discarded = outcomes.total() - outcomes["match"] - outcomes["noisy"]
    assert discarded <= MOST_DISCARDED * outcomes.total(), f"{outcomes} for {recipe!r}"


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize("dtype", ARCHITECTURES)
def test_the_backends_agree(dtype, half, record_property):
    """In two halves, so that two test workers can share the work."""
    recipes = draw_recipes(dtype, ARCHITECTURES[dtype])[half::2]
    score = Score()
    failures = []
    for index, recipe in enumerate(recipes):
        try:
            try_recipe(recipe, index, score)
        except Exception:  # an hour's run should not stop at its first finding
            failures.append(traceback.format_exc())
            print(failures[-1])
        print(f"{index + 1} of {len(recipes)}: {dict(score.outcomes)}", flush=True)

    total = score.outcomes.total()
    summary = (
        f"{dtype}: {len(recipes)} architectures, {total} live examples, {dict(score.outcomes)}"
    )
    record_property("summary", summary)
    if LONG:
        gaps = ", ".join(f"{name} {gap:.0e}" for name, gap in sorted(score.largest.items()))
        record_property("summary", f"{dtype}, largest gaps: {gaps}")
        record_property("summary", f"{dtype}, discarded: {score.discarded}")
    assert not failures, "\n".join(failures)
    assert total >= EXAMPLES * len(recipes)
    assert score.outcomes["match"] + score.outcomes["noisy"] > 0.9 * total, summary


def test_the_drawn_recipes_cover_everything():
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
        *("PerBatch", "gradient clipping", "SGD nesterov", "SGD weight_decay"),
        *("Median", "TrimmedMean", "SecureMean", "adaptive clip"),
        *(
            f"{name} {has} noise"
            for name in ("GaussianDP", "Quantized")
            for has in ("with", "without")
        ),
    }
    assert wanted - seen == set()
