"""What `check` of a correct run costs beside training: `python benchmarks/check.py`."""

import time

from workloads import WORKLOADS

import refimpl as ri

ROUNDS = {"softmax": 50, "mlp": 20, "tiny-clients": 10, "story000": 12, "story003": 3}


def measure(name: str) -> tuple[float, float, str]:
    """The run has each batch's rows reversed, so it rounds, and turns ties, as another would."""
    recipe, cohort = WORKLOADS[name].recipe(), WORKLOADS[name].cohort()
    backwards = [[(x[::-1].copy(), y[::-1].copy()) for x, y in client] for client in cohort]
    backend = ri.NumpyBackend(recipe)
    trace, training = ri.Trace(state := backend.initialize(), recipe), 0.0
    backend.next(state, cohort)  # the first round pays for imports
    for _ in range(ROUNDS[name]):
        began = time.perf_counter()
        state = backend.next(state, backwards).state
        training += time.perf_counter() - began
        trace.add(cohort, state)
    check = ri.check
    began = time.perf_counter()
    report = check(trace)
    return training, time.perf_counter() - began, report.verdict


if __name__ == "__main__":
    print(f"{'workload':14}{'rounds':>7}{'train s':>9}{'check s':>9}{'ratio':>7}  verdict")
    for name, rounds in ROUNDS.items():
        training, checking, verdict = measure(name)
        times = f"{training:9.2f}{checking:9.2f}{checking / training:7.2f}"
        print(f"{name:14}{rounds:7}{times}  {verdict}", flush=True)
