"""A character LSTM learns English from clients that each hold one chapter of a book.

The model is that of TFF's Shakespeare task, with fewer units. The text is the King James Bible
of 1611, from Debian's package bible-kjv: a heading for each chapter, and a line for each verse.

    bible -l0 gen1:1-rev22:21 > kjv.txt
    python examples/char_lstm.py kjv.txt
"""

import argparse
import re
from pathlib import Path

import numpy as np

import refimpl as ri
from refimpl.data import characters

STEPS = 40


def read_chapters(path: Path) -> dict[str, ri.Examples]:
    _, *parts = re.split(r"^(\S.*)$", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {
        heading: characters.from_snippets(re.findall(r"\d+ (.+)", verses), STEPS)
        for heading, verses in zip(parts[::2], parts[1::2], strict=True)
    }


def tokens(examples: ri.Examples) -> np.ndarray:
    return examples.y[examples.y != characters.PADDING]


def show(name: str, log_probabilities: np.ndarray, truth: np.ndarray) -> None:
    """Scores predictions, which have a row for each true token."""
    accuracy = np.mean(log_probabilities.argmax(axis=1) == truth)
    bits = -np.mean(log_probabilities[np.arange(len(truth)), truth]) / np.log(2)
    print(f"{name:<9} accuracy {accuracy:.3f}, {bits:.2f} bits a character", flush=True)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--rounds", type=int, default=40)
parser.add_argument("--units", type=int, default=64, help="TFF's task has 256")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

clients = read_chapters(options.text)
test = ri.Examples.pool([clients.pop(heading) for heading in list(clients)[::100]])
truth = tokens(test)
print(f"{len(clients):,} chapters to train on, and {len(truth):,} characters of others to test on")

# The unigram model knows how common each character is, and nothing of what came before it.
seen = tokens(ri.Examples.pool(clients.values()))
counts = 1 + np.bincount(seen, minlength=characters.VOCABULARY)
show("unigram", np.tile(np.log(counts / counts.sum()), (len(truth), 1)), truth)

model = ri.zoo.shakespeare_lstm((STEPS,), characters.VOCABULARY, units=options.units)
loss = ri.SparseCategoricalCrossentropy(from_logits=True, masked_tokens=[characters.PADDING])
backend = ri.NumpyBackend(ri.FedAvg(model, ri.Adam(0.01), loss=loss, seed=options.seed))
state = backend.initialize()
for round in range(options.rounds):
    cohort = ri.sample_cohort(clients, round, size=2, batch_size=8, seed=options.seed)
    state = backend.next(state, cohort).state
    if state.round % 10 == 0 or state.round == options.rounds:
        logits = ri.predict(model, state.weights, test.x)[test.y != characters.PADDING]
        normalizer = np.logaddexp.reduce(logits, axis=1, keepdims=True)
        show(f"round {state.round}", logits - normalizer, truth)
