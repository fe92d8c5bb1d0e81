"""The main proof: on recipes that Hypothesis draws, live TFF and the engine agree on everything.

A TFF build takes seconds and a round a twentieth of one, so each drawn recipe is built once and
then meets many drawn rates, weights and cohorts.
"""

import collections
import dataclasses
import functools
import os
import traceback
import typing

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

from parity_tests import strategies
from parity_tests.live import agreement
from parity_tests.live.features import features
from refimpl.batch_checks import map_inputs
from refimpl.checking.judge.allowances import partly_float32
from refimpl.descriptions.aggregators import is_noisy
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.losses import Loss
from refimpl.testing.strategies import _without_constants

pytestmark = pytest.mark.tff

LONG = os.environ.get("REFIMPL_PROFILE") == "long"
ARCHITECTURES = {"float64": 140, "float32": 60} if LONG else {"float64": 26, "float32": 14}
EXAMPLES = 54 if LONG else 14  # for each architecture
# An example that is not within the fixed tolerances, but that the judge finds no fault in, proves
# less. Of each recipe's examples, at most this share may be such.
MOST_DISCARDED = 0.25
IN_FLOAT32 = ("Clipping", "adaptive clipping", "SecureMean", "GaussianDP without noise")


@functools.cache
def draw_recipes(dtype, count):
    """`count` recipes of distinct architectures, taking first those that add the most features."""
    drawn = {}

    @settings(max_examples=30 * count, phases=[Phase.generate])
    @given(strategies.recipes(dtype))
    def collect(recipe):
        drawn.setdefault(recipe.model, recipe)

    with _without_constants():  # or the recipes would depend on which modules are loaded
        collect()
    pool, chosen, seen = (
        [(recipe, features(recipe)) for recipe in drawn.values()],
        [],
        collections.Counter(),
    )
    while len(chosen) < count:
        best = max(range(len(pool)), key=lambda i: sum(16.0 ** -seen[f] for f in pool[i][1]))
        recipe, its_features = pool.pop(best)
        chosen.append(recipe)
        seen.update(its_features)
    return chosen


def spoiled(x):
    """Numbers become NaN, and tokens all padding."""
    return x * np.nan if x.dtype.kind == "f" else x * 0


@st.composite
def examples(draw, recipe, hostile, evaluates, weighted):
    """`hostile` adds a batch of no rows to every cohort, and sometimes a spoiled one or no clients.

    `weighted` gives sample weights to some batches of every cohort.
    """
    recipe, rng = draw(strategies.with_rates(recipe)), np.random.default_rng(draw(strategies.seeds))

    def with_weights(batch):
        return strategies.with_sample_weights(batch, recipe.model, rng)

    cohorts = []
    for sizes in draw(st.lists(strategies.cohort_sizes, min_size=2, max_size=3)):
        cohort = strategies.random_cohort(recipe, sizes, rng)
        if getattr(recipe.loss, "ignore_class", None) is not None and draw(st.booleans()):
            x, y = strategies.random_batch(recipe, 2, rng)
            cohort[0].insert(0, (x, np.full_like(y, recipe.loss.ignore_class)))
        if hostile:
            cohort[0].insert(draw(st.integers(0, 1)), strategies.random_batch(recipe, 0, rng))
            if draw(strategies.rarely):
                x, y = strategies.random_batch(recipe, 2, rng)
                cohort[-1].append((map_inputs(spoiled, x), y))
        if weighted:
            cohort = [[with_weights(b) if rng.random() < 0.4 else b for b in it] for it in cohort]
            cohort[-1].append(with_weights(strategies.random_batch(recipe, 3, rng)))
        cohorts.append([] if hostile and draw(st.integers(0, 9)) == 9 else cohort)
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
    @given(
        examples(recipe, hostile=index % 3 == 0, evaluates=index % 3 == 1, weighted=index % 4 == 0)
    )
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
        *("chain", "several inputs", "nested model", "shared weights", "shared BatchNormalization"),
        *("stretching", "Concatenate on an inner axis", "training=False", "keepdims"),
        *("causal", "strided Conv1D", "dilated Conv1D", "gelu", "elu", "swish"),
        *("Normalization by settings", "Normalization by weights"),
        *("reset after", "reset before", "go_backwards"),
        *(f"Bidirectional {mode}" for mode in ("concat", "sum", "mul", "ave")),
        *(f"masked {name}" for name in ("LSTM", "GRU", "Bidirectional", "GlobalAveragePooling1D")),
        *("masked merge", "open length", "a label at each step", "a mask at the output"),
        *("reduction", "label_smoothing", "class_weight", "masked_tokens", "ignore_class -1"),
        *(kind.__name__ for kind in typing.get_args(Loss)),
    }
    assert wanted - seen == set()
