"""The bundled handwritten digits. digits.txt beside this file gives their makers and licence."""

from importlib import resources

import numpy as np

from refimpl.data.examples import Examples


def load_digits() -> Examples:
    """1,797 images of shape (8, 8, 1), from 0 (paper) to 1 (ink), with labels 0 to 9."""
    with resources.files(__package__).joinpath("digits.npz").open("rb") as file:
        stored = np.load(file)
        return Examples(stored["ink"][..., None] / np.float32(16), stored["label"].astype(np.int32))
