"""How long data takes to load, and how much memory: `python benchmarks/data.py`.

Each case runs in a fresh process. Its time includes importing refimpl, and its memory is the
whole process's peak. The files are synthetic, and take 3 GB in the temporary folder.
"""

import contextlib
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

MEASURE = """
import pathlib, sys, time
start = time.perf_counter()
import refimpl as ri
clients = ri.load_clients(sys.argv[1], {options})
rows = sum(len(clients[id]) for id in list(clients)[:: {step}])
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(f"{{rows:,}} | {{time.perf_counter() - start:.2f}} | {{time.process_time():.2f}} |", end=" ")
print(int(peak) // 1000)
"""
TABLE = "client='site', label='outcome'"


def people(rows: int) -> pa.Table:
    """1,000 clients, a text label, a category, and eight measurements with four decimals."""
    rng = np.random.default_rng(0)
    columns = {
        "site": np.char.add("site ", rng.integers(1000, size=rows).astype(str)),
        "outcome": rng.choice(["better", "same", "worse"], rows),
        "group": rng.choice(["north", "south", "east", "west"], rows),
    }
    return pa.table(columns | {f"m{i}": rng.normal(50, 10, rows).round(4) for i in range(8)})


def write_european(table: pa.Table, path: Path) -> None:
    texts = [pa.compute.replace_substring(column.cast(pa.string()), ".", ",") for column in table]
    options = pyarrow.csv.WriteOptions(delimiter=";", quoting_style="none")
    pyarrow.csv.write_csv(pa.table(texts, names=table.column_names), path, options)


def write_emnist(path: Path, clients: int, each: int = 200) -> None:
    """As TFF's writer lays it out: no index, and one 3 KB message for each image."""

    def field(number: int, payload: bytes) -> bytes:
        size = len(payload)
        length = [size] if size < 128 else [size % 128 + 128, size // 128]
        return bytes([number << 3 | 2, *length]) + payload

    pixels = field(1, b"pixels") + field(2, field(2, field(1, np.ones(784, "<f4").tobytes())))
    label = field(1, b"label") + field(2, field(3, field(1, b"\7")))
    message = field(1, field(1, pixels) + field(1, label))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.execute("CREATE TABLE client_metadata (client_id, split_name, num_examples)")
        for client in (f"f{number:04}" for number in range(clients)):
            rows = [(client, message)] * each
            database.executemany("INSERT INTO examples VALUES ('all_train', ?, ?)", rows)
            database.execute(
                "INSERT INTO client_metadata VALUES (?, 'all_train', ?)", (client, each)
            )


def measure(name: str, path: Path, options: str = "", step: int = 1) -> None:
    command = [sys.executable, "-c", MEASURE.format(options=options, step=step), str(path)]
    print(f"| {name} | {subprocess.check_output(command, text=True).strip()} |", flush=True)
    path.unlink()


def main(folder: Path) -> None:
    print("| Source | Examples read | Seconds | CPU seconds | Peak MB |\n|---|--:|--:|--:|--:|")
    for rows in (100_000, 1_000_000):
        table = people(rows)
        pyarrow.csv.write_csv(table, folder / "people.csv")
        measure("CSV, 11 columns", folder / "people.csv", TABLE)
        write_european(table, folder / "people.csv")
        measure("CSV with decimal commas", folder / "people.csv", TABLE)
        pyarrow.parquet.write_table(table, folder / "people.parquet")
        measure("Parquet", folder / "people.parquet", TABLE)
    for clients in (340, 3400):
        write_emnist(folder / "emnist.sqlite", clients)
        measure(f"SQLite, 10 of {clients:,} clients", folder / "emnist.sqlite", step=clients // 10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
