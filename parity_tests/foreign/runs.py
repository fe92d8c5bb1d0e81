"""From a seed to the trace of a run."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np

import refimpl as ri
from parity_tests.foreign import jax_loop, keras_loop, tff_loop
from parity_tests.foreign.bugs import BUGS, misconfigured
from parity_tests.foreign.jax_model import fresh_weights, split
from parity_tests.foreign.plans import draw_plan
from parity_tests.foreign.writers import draw_cohorts, pooled_batches


def make_run(seed, folder, bug=None, **pins):
    """The trace of one run, which carries the recipe that was meant.

    `folder` is the public data. `pins` fix choices of `draw_plan`, as in `framework="jax"`,
    `dropout=["seeded", "unseeded"]` or `dropout_rate=0.5`. The seed decides all else, except the
    masks that TFF does not repeat: unseeded ones, and all under its iterator loop.
    """
    return run(make_plan(seed, bug, **pins), folder)


def make_plan(seed, bug=None, **pins):
    needs = BUGS[bug] if bug else {}
    for choice in needs.keys() & pins.keys():
        if not set(np.ravel(pins[choice])) <= set(np.ravel(needs[choice])):
            raise ValueError(f"{bug} needs {choice}={needs[choice]}, not {pins[choice]}")
    return replace(draw_plan(seed, **(needs | pins)), bug=bug)


def run(plan, folder):
    start = start_weights(plan, folder)
    cohorts = draw_cohorts(plan, folder)
    if plan.framework in tff_loop.LOOPS:
        return tff_loop.record(misconfigured(plan), start, cohorts, plan.recipe())
    train = {"jax": jax_loop.train, "keras": keras_loop.train}[plan.framework]
    trace = ri.Trace(list(start.values()), plan.recipe())
    for cohort, weights in zip(cohorts, train(misconfigured(plan), start, cohorts), strict=True):
        trace.add(cohort, weights)
    return trace


def start_weights(plan, folder):
    if plan.pretrained:
        return _pretrained(plan.model, plan.white_background, folder)
    return fresh_weights(plan.architecture, np.random.default_rng([plan.seed, 2]))


@cache
def _pretrained(model, white_background, folder):
    plan = draw_plan(0, model=model, dropout="none")
    fresh = fresh_weights(plan.architecture, np.random.default_rng(0))
    batches = pooled_batches(folder, white_background)
    optimizer = jax_loop.Optimizer(ri.Adam(0.002), split(fresh)[0])
    trained = jax_loop.train_client(plan, fresh, batches, optimizer, jax.random.PRNGKey(0))
    return {name: np.asarray(trained[name]) for name in fresh}
