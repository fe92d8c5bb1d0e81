"""Counts what `check` says about many planted and correct runs, for docs/evidence.md.

python -m parity_tests.checking.survey planted 40 [DATA_FOLDER]
python -m parity_tests.checking.survey correct 1000 [DATA_FOLDER]
"""

import collections
import sys
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, seed, settings

import refimpl as ri
from parity_tests.checking.cases import SETTINGS, cases, load_writers


def outcome(report, kind):
    if kind is None or report.verdict != "mismatch":
        return report.verdict
    return "named" if report.kinds == [kind] else "wrong cause" if report.kinds else "no cause"


def count(kind, runs, writers, **options):
    counts = collections.Counter()

    @seed(f"{kind} {runs}")
    @settings(
        max_examples=runs,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(kind, writers, **options))
    def one(case):
        report = ri.check(case.trace())
        counts[result := outcome(report, kind)] += 1
        if result not in (["named"] if kind else ["match", "consistent"]):
            recipe, verdicts = case.recipe, [(r.verdict, r.kinds) for r in report.rounds]
            facts = recipe.client_optimizer, recipe.server_optimizer, recipe.model.dtype, verdicts
            print("   ", result, case.bugs, *facts, file=sys.stderr)

    one()
    return dict(+counts)


if __name__ == "__main__":
    job, runs, *folder = sys.argv[1:]
    writers = load_writers(Path(folder[0])) if folder else None
    if job == "correct":
        print(count(None, int(runs), writers))
    else:
        for kind in SETTINGS if job == "planted" else [job]:
            print(f"{kind:24}", count(kind, int(runs), writers), flush=True)
