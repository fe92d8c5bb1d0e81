"""The download, against a server of our own on the loopback interface."""

import http.server
import lzma
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import refimpl as ri
from parity_tests.data.samples import change_database, example, write_database
from refimpl.cli.data_options import DataOptions
from refimpl.data import emnist


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """Serves a small database, whose counts stand in for the documented ones."""
    rows = [
        (split, client, example(np.ones(784), label))
        for label, split in enumerate(emnist.DOCUMENTED)
        for client in "aab"
    ]
    database = write_database(tmp_path / "served.sqlite", rows)
    body = lzma.compress(database.read_bytes(), lzma.FORMAT_ALONE, preset=0)
    site = SimpleNamespace(body=body, length=len(body), status=200, requests=0, database=database)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests += 1
            self.send_response(site.status)
            if site.length:
                self.send_header("Content-Length", str(site.length))
            self.end_headers()
            self.wfile.write(site.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/emnist_all.sqlite.lzma"
        monkeypatch.setattr(emnist, "ADDRESS", address)
        monkeypatch.setattr(emnist, "DOCUMENTED", dict.fromkeys(emnist.DOCUMENTED, (2, 3)))
        for name, value in {
            "REFIMPL_EMNIST_URL": address,
            "no_proxy": "*",
            "HOME": tmp_path,
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("USERPROFILE", str(tmp_path))
        site.cache = tmp_path / ".tff"
        yield site
        server.shutdown()


@pytest.mark.parametrize("tells_length", [True, False])
def test_it_downloads_once_with_progress(site, capsys, tells_length):
    site.length *= tells_length
    data = DataOptions("emnist").load()
    assert (data.classes, data.input_shape) == (10, (28, 28, 1))
    assert (data.train["a"].y.tolist(), data.test["b"].y.tolist()) == ([0, 0], [1])
    everything = DataOptions("emnist", split="all_train").load()
    assert (everything.classes, everything.test["b"].y.tolist()) == (62, [3])
    assert site.requests == 1 and list(site.cache.iterdir()) == [site.cache / "emnist_all.sqlite"]
    printed = capsys.readouterr()
    assert "Downloading EMNIST" in printed.err and not printed.out


def test_tff_s_copy_is_used_but_not_trusted(site):
    site.cache.mkdir()
    copy = site.database.rename(site.cache / "emnist_all.sqlite")
    assert list(ri.load_clients("emnist")) == ["a", "b"]
    copy.write_bytes(copy.read_bytes()[:9000])
    with pytest.raises(ri.InputError, match="Delete it"):
        ri.load_clients("emnist")
    assert site.requests == 0 and copy.exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "a whole download"),
        ("404", "404"),
        ("web page", "a whole download"),
        ("endless", "unpacks to more than"),
        ("DELETE FROM examples WHERE rowid = 1", "3 examples in digits_only_train, got 2 with 2"),
        ("DELETE FROM client_metadata WHERE client_id = 'b'", "got 1 with 2"),
    ],
)
def test_a_bad_download_leaves_nothing(site, monkeypatch, fault, message):
    if fault == "cut":
        site.body = site.body[:-40]
    elif fault == "404":
        site.status = 404
    elif fault == "web page":
        site.body, site.length = b"<html>Please sign in</html>", 0
    elif fault == "endless":
        monkeypatch.setattr(emnist, "MAX_BYTES", 1000)
    else:
        change_database(site.database, fault)
        site.body, site.length = lzma.compress(site.database.read_bytes(), preset=0), 0
    with pytest.raises(ri.InputError, match=message):
        ri.load_clients("emnist")
    assert not list(site.cache.iterdir())


def test_what_a_killed_download_left_is_removed(site):
    site.cache.mkdir()
    old, running = (site.cache / f".0000000{i}.emnist_all.sqlite" for i in (0, 1))
    old.touch()
    running.touch()
    os.utime(old, (0, 0))
    ri.load_clients("emnist")
    assert running.exists() and not old.exists()
