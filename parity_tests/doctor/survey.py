"""Hits, misses and false alarms. `python -m parity_tests.doctor.survey` prints them."""

import collections
import os
import sys

import numpy as np
from hypothesis import given

import refimpl as ri
from parity_tests.diff.survey import print_table, real_writers, sweep
from parity_tests.doctor.planting import PLANTERS, problems

OUTCOMES = ["named", "named, with another", "wrong cause", "healthy"]


def on_digits():
    return problems(list(ri.partition.iid(ri.load_digits(), 20).values()), 10)


def on_writers(folder):
    writers = real_writers(folder, 110).values()
    return problems([each for each in writers if len(set(each.y)) > 1], 62)  # one wrote one class


def tally(kind, source, examples, on_report=None):
    """With `kind` None, nothing is planted."""
    counts = collections.Counter()

    @sweep(examples)
    @given(source)
    def run(problem):
        rng = np.random.default_rng(problem.seed + 1)
        report = (PLANTERS[kind](problem, rng) if kind else problem).examine()
        if kind in report.kinds:
            counts["named" if report.kinds == [kind] else "named, with another"] += 1
        else:
            counts["wrong cause" if report.kinds else "healthy"] += 1
        if on_report:
            on_report(report)

    run()
    return counts


def main(examples):
    sources = {"Random models on the bundled digits": on_digits()}
    if folder := os.environ.get("REFIMPL_DATA"):
        sources["Random models on real writers"] = on_writers(folder)
    for title, source in sources.items():
        print_table(title, OUTCOMES, {kind: tally(kind, source, examples) for kind in PLANTERS})
        print("\nWith nothing planted:", dict(tally(None, source, 10 * examples)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
