"""Truncated, empty, mislabelled and oversized files: an error that names the file."""

import gzip
import io
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, strategies as st

import refimpl as ri
from parity_tests.data.samples import example, idx_bytes, write_database

NAMES = ["a.csv", "a.parquet", "a.npz", "a.json", "a.sqlite", "a.h5", "a-images-idx3-ubyte.gz"]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder, x, y = tmp_path_factory.mktemp("good"), np.ones((2, 2)), np.arange(2)
    (folder / "a.csv").write_text('y,x,kind\n0,1.5,"a"\n1,2.5,"b"\n')
    pyarrow.parquet.write_table(pa.table({"y": y, "x": ["p", "q"]}), folder / "a.parquet")
    np.savez_compressed(folder / "a.npz", x=x, y=y)
    (folder / "a.json").write_text(json.dumps({"user_data": {"u": {"x": [[1]], "y": [0]}}}))
    write_database(folder / "a.sqlite", [("s", "u", example([1, 2], 0))])
    with h5py.File(folder / "a.h5", "w") as file:
        file["examples/u/x"], file["examples/u/y"] = x, y
    (folder / NAMES[-1]).write_bytes(gzip.compress(idx_bytes(x.astype(np.uint8))))
    (folder / "a-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(y.astype(np.uint8))))
    contents = {name: (folder / name).read_bytes() for name in NAMES}
    assert all(read(folder, name, contents[name]) for name in NAMES)
    return folder, contents


def read(folder, name, content):
    (folder / name).write_bytes(content)
    label = "y" if name.endswith((".csv", ".parquet")) else None
    return dict(ri.load_clients(folder / name, label=label))


@pytest.mark.parametrize("name", NAMES)
def test_empty_truncated_and_mislabelled_files(good, name):
    folder, contents = good
    others = [content for other, content in contents.items() if other != name]
    if name == "a.csv":
        others.remove(contents["a.parquet"])  # which is simply read as what it is
    whole = contents[name]
    for content in [
        b"",
        whole[:3],
        whole[: len(whole) // 2],
        pickle.dumps([1]),
        b"<html>",
        *others,
    ]:
        with pytest.raises(ri.InputError, match=name):
            read(folder, name, content)


# HDF5 is left out: its C library may crash or hang on damaged bytes, which Python cannot catch.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "a.h5"])
@given(st.data())
def test_damage_never_gives_another_kind_of_error(good, name, data):
    folder, contents = good
    content = bytearray(contents[name])
    used = [index for index, byte in enumerate(content) if byte]
    content[data.draw(st.sampled_from(used))] = data.draw(st.integers(0, 255))
    try:
        assert read(folder, name, bytes(content))
    except ri.InputError as error:
        assert name in str(error)


def test_a_missing_file_and_an_empty_folder(tmp_path):
    with pytest.raises(ri.InputError, match="no such file"):
        ri.load_clients(tmp_path / "nowhere.csv")
    with pytest.raises(ri.InputError, match="files of CSV"):
        ri.load_clients(tmp_path)


CAPPED = """
import resource, sys
import refimpl as ri, pyarrow.parquet
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_DATA, (pages * 4096 + 2**29,) * 2)
for path in sys.argv[1:]:
    try:
        ri.load_clients(path, label=None if "idx" in path else "y")
    except ri.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets a limit on memory as Linux does")
def test_huge_claims_are_refused_under_a_memory_cap(write, tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "claim.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    repeated = pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int32), ["x" * 10**5])
    pyarrow.parquet.write_table(
        pa.table({"y": repeated}), tmp_path / "text.parquet", store_schema=False
    )
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**31 + 1)
    expected = {
        tmp_path / "claim.npz": "8,000,000,000,000 bytes",
        tmp_path / "text.parquet": "a claim of 10,000,000,000",
        tmp_path / "huge.csv": "at most 2,147,483,648 bytes",
        write(
            gzip.compress(b"\0\0\x08\x02" + struct.pack(">2I", 10**6, 10**6)), "a.idx.gz"
        ): "a claim",
        write("y" + ",x" * 60_000 + "\n", "wide.csv"): "at most 50,000 columns",
    }
    lines = subprocess.check_output(
        [sys.executable, "-c", CAPPED, *expected], text=True
    ).splitlines()
    for (path, cause), line in zip(expected.items(), lines, strict=True):
        assert str(path) in line and cause in line
