"""Random runs for `check`: correct ones, and ones in which a given mistake can show."""

import dataclasses

import numpy as np
from hypothesis import strategies as st

import refimpl as ri
from parity_tests.checking.own_run import OwnRun
from parity_tests.strategies import between, random_weights, seeds

ROUNDS = 3
SIDES = st.sampled_from(["client", "server"])
_FACTORS = st.sampled_from([1.001, 0.999, 1.05, 0.5, 2.0]) | between(0.2, 0.9) | between(1.1, 3)
SETTINGS = {
    "start-weights-lost": st.integers(0, 50),
    "weights-not-moving": st.sampled_from([0, 1, 2, "restarts"]),
    "unweighted-mean": st.just(True),
    "weighted-by-batches": st.just(True),
    "update-scaled": st.tuples(st.sampled_from(["divisor", "server rate", "client rate"]), _FACTORS)
    | st.just(("divisor", -1.0)),
    "client-dropped": st.integers(0, 4),
    "one-client-wins": st.integers(0, 4),
    "clients-chained": st.just(True),
    "optimizer-state-kept": st.sampled_from(["client", "shared"]),
    "server-state-lost": st.just(True),
    "schedule-shifted": st.tuples(SIDES, st.sampled_from([1, -1])),
    "schedule-restarts": st.tuples(SIDES, st.sampled_from(["always", "resumed"]))
    | st.just(("client", "batches")),
    "summed-loss": st.just(True),
    "gradient-clipping": st.sampled_from(["missing", "each", "unexpected", "unexpected each"]),
    "proximal-sign": st.just(True),
    "statistics-left-behind": st.just(True),
}


@dataclasses.dataclass
class Case:
    recipe: ri.FedAvg
    bugs: dict
    weights: list = dataclasses.field(repr=False)
    cohorts: list = dataclasses.field(repr=False)

    def trace(self, **settings):
        return OwnRun(self.recipe, self.bugs).trace(self.weights, self.cohorts, **settings)


@st.composite
def models(draw, shape, classes, dtype, batch_norm):
    """A ReLU CNN, or a dense network with up to two hidden layers."""
    activation = draw(st.sampled_from(["relu", "relu", "tanh"]))
    layers = []
    for _ in range(draw(st.integers(0, 2))):
        layers.append(ri.Conv2D(draw(st.integers(2, 8)), 3, padding="same", activation=activation))
        layers.append(draw(st.sampled_from([ri.MaxPooling2D(2)] * 3 + [ri.AveragePooling2D(2)])))
    layers.append(ri.Flatten())
    layers += [ri.Dense(n, activation) for n in draw(st.lists(st.integers(6, 24), max_size=2))]
    if batch_norm:
        layers[-1:] = [layers[-1], ri.Dense(8), ri.BatchNormalization(), ri.Activation(activation)]
    return ri.Model([*layers, ri.Dense(classes, "softmax")], shape, dtype)


@st.composite
def optimizers(draw, side, kind, setting):
    stateful = kind == {"client": "optimizer-state-kept", "server": "server-state-lost"}[side]
    # Adam all but cancels a factor on what it is given, so such a mistake could not show.
    scaled = (kind, side) == ("summed-loss", "client") or (
        kind == "update-scaled" and side == "server" and setting[0] != "server rate"
    )
    family = draw(
        st.sampled_from(["sgd"] * 3 * (not stateful) + ["momentum"] + ["adam"] * (not scaled))
    )
    low, high = (0.5, 1.2) if side == "server" else (0.01, 0.1)
    rate = draw(between(0.002, 0.01) if family == "adam" else between(low, high))
    rate /= 10 if (kind, side) == ("summed-loss", "client") else 1
    if (str(kind).startswith("schedule") and setting[0] == side) or not draw(st.integers(0, 3)):
        rate = ri.ExponentialDecay(rate, 1, draw(between(0.6, 0.97)))
    if family == "adam":
        return ri.Adam(rate)
    return ri.SGD(rate, draw(between(0.5, 0.9)) if family == "momentum" else None)


def noise_clients(rng):
    """Random images, where real writers are not at hand."""
    x, y = rng.normal(size=(6, 60, 8, 8, 1)).astype(np.float32), rng.integers(5, size=(6, 60))
    return {client: ri.Examples(x[client], y[client]) for client in range(6)}


@st.composite
def cases(draw, kind=None, writers=None, dtypes=("float32", "float32", "float64")):
    """A run with the mistake `kind`, or with none. `writers` maps ids to real Examples."""
    rng, setting = np.random.default_rng(draw(seeds)), draw(SETTINGS[kind]) if kind else None
    clients = writers or noise_clients(rng)
    shape, classes = clients[next(iter(clients))].x.shape[1:], 62 if writers else 5
    batch_norm = kind == "statistics-left-behind" or not draw(st.integers(0, 7))
    model = draw(models(shape, classes, draw(st.sampled_from(dtypes)), batch_norm))
    sides = [draw(optimizers(side, kind, setting)) for side in ("client", "server")]
    recipe = ri.FedAvg(model, *sides)
    if kind == "proximal-sign" or not draw(st.integers(0, 7)):
        recipe = ri.FedProx(model, *sides, proximal_strength=draw(between(0.1, 1)))

    # Sizes differ in examples and in batches, so that no way of weighting hides another.
    sizes = rng.permutation([13, 22, 37, 46, 55])[: draw(st.integers(3, 4))]
    ids = rng.choice(list(clients), len(sizes), replace=False).tolist()
    cohorts = [
        {c: clients[c][:n].batches(10, seed=number) for c, n in zip(ids, sizes, strict=True)}
        for number in range(ROUNDS)
    ]
    weights = list(ri.initial_weights(model, draw(seeds)))
    if kind == "start-weights-lost" or draw(st.booleans()):
        weights = random_weights(model, rng)
    if kind == "gradient-clipping":
        recipe, setting = _with_clipping(recipe, setting, weights, cohorts, draw(between(0.1, 0.6)))
    return Case(recipe, {kind: setting} if kind else {}, weights, cohorts)


def _with_clipping(recipe, how, weights, cohorts, share):
    """A limit that the gradients do reach."""
    plain = OwnRun(recipe)
    plain.trace(weights, cohorts[:1])
    limit = plain.largest_norm * share * (0.5 if how == "unexpected each" else 1)
    if not how.startswith("unexpected"):
        recipe = dataclasses.replace(recipe, gradient_clip_norm=limit)
    return recipe, ("each" if "each" in how else "global", None if how == "missing" else limit)


def load_writers(folder):
    """Federated EMNIST's writers who have at least 55 images, with ink as 1."""
    stored = np.load(folder / "femnist" / "writers.npz")
    x = (1 - stored["train_pixels"] / np.float32(255)).reshape(-1, 28, 28, 1)
    y, writer = stored["train_label"].astype(np.int32), stored["train_writer"]
    clients = {int(w): ri.Examples(x[writer == w], y[writer == w]) for w in np.unique(writer)}
    return {client: examples for client, examples in clients.items() if len(examples) >= 55}
