"""Federated EMNIST: TFF's cached copy, or a download that is checked before it is kept."""

import http.client
import lzma
import os
import time
import urllib.request
from pathlib import Path
from typing import IO

from refimpl.data.formats.tff_sqlite import Database
from refimpl.errors import InputError
from refimpl.files.atomic import replacing

ADDRESS = "https://storage.googleapis.com/tff-datasets-public/emnist_all.sqlite.lzma"
# Clients and examples, from the docstring of TFF's `emnist.load_data`. It gives no checksum.
DOCUMENTED = {
    "digits_only_train": (3_383, 341_873),
    "digits_only_test": (3_383, 40_832),
    "all_train": (3_400, 671_585),
    "all_test": (3_400, 77_483),
}
MAX_BYTES = 16 * 2**30  # 1.1 million examples at 4 KiB a row come to 4.3 GiB
_TIMEOUT = 60  # seconds of silence
_CHUNK = 2**20


def open_emnist() -> Database:
    path = Path.home() / ".tff" / "emnist_all.sqlite"
    if not path.exists():
        _download(os.environ.get("REFIMPL_EMNIST_URL") or ADDRESS, path)
    try:
        database = Database(path)
        _check_counts(database, _listed_counts(database))
    except InputError as error:
        hint = "An interrupted download by TFF leaves such a file. Delete it, and run this again."
        raise InputError(error.where, error.expected, error.found, hint) from error
    return database


def _download(address: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    with replacing(path) as scratch:
        try:
            with scratch.open("wb") as file:
                _unpack(address, file)
        except (OSError, EOFError, ValueError, lzma.LZMAError, http.client.HTTPException) as error:
            hint = (
                f"Nothing was kept. Try again, set REFIMPL_EMNIST_URL to a mirror, or put the "
                f"unpacked file at {path}."
            )
            raise InputError(address, "a whole download", f"a failure ({error})", hint) from error
        database = Database(scratch, where=address)
        _check_counts(database, _listed_counts(database))
        _check_counts(database, _stored_counts(database))


def _unpack(address: str, file: IO[bytes]) -> None:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        urllib.request.urlopen(address, timeout=_TIMEOUT) as response,
        Progress(*columns, console=Console(stderr=True)) as progress,
    ):
        size = int(response.headers.get("Content-Length", 0))
        counted = progress.wrap_file(response, size, description="Downloading EMNIST")
        with lzma.open(counted) as unpacked:
            while chunk := unpacked.read(_CHUNK):
                file.write(chunk)
                if file.tell() > MAX_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes")


def _remove_abandoned(path: Path) -> None:
    """A killed process cannot remove its scratch file. One still in use has a recent date."""
    for scratch in path.parent.glob(f".????????.{path.name}"):
        if time.time() - scratch.stat().st_mtime > 10 * _TIMEOUT:
            scratch.unlink(missing_ok=True)


def _listed_counts(database: Database) -> dict[str, tuple[int, int]]:
    return {
        split: (len(clients), sum(size for _, size in clients.values()))
        for split, clients in database.listed.items()
    }


def _stored_counts(database: Database) -> dict[str, tuple[int, int]]:
    query = "SELECT split_name, COUNT(DISTINCT client_id), COUNT(*) FROM examples GROUP BY 1"
    with database.connect() as connection:
        return {split: (clients, size) for split, clients, size in connection.execute(query)}


def _check_counts(database: Database, counts: dict[str, tuple[int, int]]) -> None:
    for split, documented in DOCUMENTED.items():
        if (found := counts.get(split, (0, 0))) != documented:
            expected = "{:,} clients with {:,} examples in {}".format(*documented, split)
            hint = "This is not TFF's federated EMNIST, so it was not kept."
            raise InputError(database.where, expected, "{:,} with {:,}".format(*found), hint)
