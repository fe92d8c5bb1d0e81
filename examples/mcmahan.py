"""FedAvg needs far fewer rounds than FedSGD (McMahan et al. 2017, arXiv:1602.05629).

The settings are the paper's: its 2NN model, 100 clients, an IID split and a split with two label
shards a client, a tenth of the clients in each round, and a search for each method's learning
rate. The data is not: it is Fashion-MNIST, where the paper has MNIST, so the target is lower.

    python examples/mcmahan.py /usr/share/datasets/fashion-mnist
"""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import refimpl as ri

CLIENTS, COHORT = 100, 10
SPLITS = {"IID": ri.partition.iid, "Two shards": ri.partition.shards}


@dataclass(frozen=True)
class Method:
    name: str
    batch_size: int | None  # None: one batch of all the client's examples
    rates: tuple[float, ...]  # the likeliest first, as each run is cut off at the best so far

    def recipe(self, model: ri.Model, rate: float, seed: int) -> ri.FedAvg | ri.FedSGD:
        if self.batch_size is None:
            return ri.FedSGD(model, server_optimizer=ri.SGD(rate), seed=seed)
        return ri.FedAvg(model, client_optimizer=ri.SGD(rate), seed=seed)


METHODS = (
    Method("FedSGD", None, (0.22, 0.1, 0.46, 0.046)),
    Method("FedAvg, E=1, B=10", 10, (0.046, 0.1, 0.022, 0.22, 0.01)),
)


@dataclass(frozen=True)
class Experiment:
    clients: Mapping[int, ri.Examples]
    test: ri.Examples
    target: float
    seed: int = 0

    def accuracies(self, method: Method, rate: float) -> Iterator[float]:
        """The test accuracy after each round, without end."""
        model = ri.zoo.mlp(self.test.x.shape[1:])
        backend = ri.NumpyBackend(method.recipe(model, rate, self.seed))
        state = backend.initialize()
        while True:
            cohort = ri.sample_cohort(
                self.clients, state.round, size=COHORT, batch_size=method.batch_size, seed=self.seed
            )
            state = backend.next(state, cohort).state
            yield backend.evaluate(state, [self.test.batches(1000)]).pooled["accuracy"]

    def search(self, method: Method, limit: int) -> dict[float, int | None]:
        """For each rate, the first round at the target; None if another rate got there sooner."""
        found: dict[float, int | None] = {}
        for rate in method.rates:
            rounds = zip(range(1, limit + 1), self.accuracies(method, rate), strict=False)
            found[rate] = next((n for n, accuracy in rounds if accuracy >= self.target), None)
            limit = found[rate] or limit
        return dict(sorted(found.items()))


def table(folder: str, target: float, limit: int, seed: int = 0) -> Iterator[str]:
    """The lines of a Markdown table, each as soon as it is known."""
    train, test = (
        ri.Examples.pool(ri.load_clients(folder, split=split).values())
        for split in ("train", "test")
    )
    yield f"| Split | Method | Rounds to {target:.0%} | Speed-up | Rounds at each rate |"
    yield "|---|---|--:|--:|---|"
    for name, split in SPLITS.items():
        experiment = Experiment(split(train, CLIENTS, seed=seed), test, target, seed)
        fewest = []
        for method in METHODS:
            found = experiment.search(method, limit)
            fewest.append(best := min(filter(None, found.values()), default=None))
            speedup = f"{fewest[0] / best:.1f}×" if fewest[0] and best else ""
            tried = ", ".join(f"{rate}: {rounds or 'more'}" for rate, rounds in found.items())
            yield f"| {name} | {method.name} | {best or f'over {limit}'} | {speedup} | {tried} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--target", type=float, default=0.75, help="test accuracy to reach")
    parser.add_argument("--limit", type=int, default=400, help="most rounds for one rate")
    parser.add_argument("--seed", type=int, default=0)
    for line in table(**vars(parser.parse_args())):
        print(line, flush=True)
