"""A file that is refused comes with a line that converts it. The lines are run here."""

import collections
import pickle

import pytest

import refimpl as ri
from parity_tests.files.samples import SQUARE, weights_of

WEIGHTS = weights_of(SQUARE)
ModelWeights = collections.namedtuple("ModelWeights", ["trainable", "non_trainable"])


def line_for(path, found):
    with pytest.raises(ri.InputError) as error:
        ri.load_weights(path)
    assert found in error.value.found
    return error.value.hint.splitlines()[-1]


@pytest.mark.parametrize(
    "held",
    [
        WEIGHTS.to_list(),
        dict(WEIGHTS.items()),
        {"params": {f"fc{n}": {"w": WEIGHTS[2 * n], "b": WEIGHTS[2 * n + 1]} for n in range(12)}},
        ModelWeights(WEIGHTS.to_list(), []),
    ],
)
def test_the_line_for_a_pickle_converts_it_whatever_its_name(tmp_path, held):
    (path := tmp_path / "it's {a}\n.pkl").write_bytes(pickle.dumps(held))
    exec(line_for(path, "a pickle"), {})
    assert ri.load_weights(f"{path}.npz", SQUARE) == WEIGHTS


@pytest.mark.parametrize(
    ("start", "found", "call"),
    [
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.\x80\x02M\xe9\x03.", "PyTorch", "torch.load"),
        (b"\x08\t\x12\x07pytorch\x1a\x062.13.0:", "ONNX", "onnx.load"),
    ],
)
def test_other_frameworks_files_are_known_by_their_first_bytes(tmp_path, start, found, call):
    (path := tmp_path / "net").write_bytes(start)
    line = line_for(path, found)
    assert call in line
    compile(line, "line", "exec")
