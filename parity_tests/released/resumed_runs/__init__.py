"""Checkpoints that version 0.1.0 wrote, and the commands and data that they came from.

NAME.1.npz is the checkpoint after one round, and NAME.3.npz is what 0.1.0 resumed it to.
Never write them again. The data is made from the bundled digits.
"""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
_TABLE = "--data table.csv --client site --label"
RUNS = {
    "digits": "",
    "stateful": "--model softmax --partition dirichlet --alpha 0.3 --cohort-size 4 "
    "--server-optimizer adam --client-rate cosine:0.2,5 --aggregator robust --dtype float64",
    "white_bytes": "--data bytes.npz --model softmax --client-rate 0.005",
    "white_floats": "--data floats.npz --model softmax --client-optimizer momentum",
    "white_cnn": "--data small.npz",
    "classes": f"{_TABLE} name --ignore digit,ink --model softmax",
    "numbered_classes": f"{_TABLE} digit --ignore name,ink --model softmax --algorithm fedsgd",
    "quantity": f"{_TABLE} ink --ignore name,digit --model softmax --client-optimizer adam",
    "unscaled": f"{_TABLE} name --ignore digit,ink --model softmax --no-scale --client-rate 0.001",
    "weights": f"{_TABLE} name --ignore digit,ink --model softmax --weights start.npz",
    "keras_file": f"{_TABLE} name --ignore digit,ink --model start.keras",
    "white_weights": "--data small.npz --model softmax --weights start_images.npz",
}


def write_data(digits):
    """Into the current folder: dark digits on white paper, and a table of their columns' ink."""
    few = digits[digits.y < 3][:120]
    writers = np.array([f"w{row % 4}" for row in range(len(few))])
    ink = np.round(few.x[..., 0] * 16).astype(int)  # [example, 8, 8], from 0 to 16
    small = (255 - 15 * ink).astype(np.uint8)
    large = np.pad(small.repeat(2, 1).repeat(2, 2), [(0, 0), (6, 6), (6, 6)], constant_values=255)
    for name, x in [("small", small), ("bytes", large), ("floats", large / np.float32(255))]:
        np.savez(f"{name}.npz", x=x, y=few.y, client=writers)

    lines = ["site,a,b,c,d,name,digit,ink"]
    for writer, image, digit in zip(writers, ink, few.y, strict=True):
        name = ["zero", "one", "two"][digit]
        cells = [writer, *image.sum(axis=0)[2:6], name, digit, image.sum() / 8]
        lines.append(",".join(map(str, cells)))
    Path("table.csv").write_text("\n".join(lines) + "\n")
