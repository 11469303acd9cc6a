"""A record's folder. Each rank writes a file of its own, and the last to finish joins them."""

from __future__ import annotations

import gzip
import json
import os
import re
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vendor_layers.diagnostics.alignment.contents import RunRecord, from_data, to_data
from vendor_layers.diagnostics.alignment.merging import merged
from vendor_layers.errors import RecordError

WHOLE = "record.json.gz"
_FORMAT, _VERSION = "vendor_layers record", 1
_START = f'{{"format":"{_FORMAT}"'.encode()
_RANKS = re.compile(r"rank-(\d+)\.(running|ended)\.json\.gz")
_MOST_BYTES = 256 * 2**20  # of one file, unpacked
_CLOCK_SKEW = 300.0  # seconds between hosts


def _file_of(folder: Path, rank: int, has_ended: bool) -> Path:
    return folder / f"rank-{rank:05d}.{'ended' if has_ended else 'running'}.json.gz"


def _files(folder: Path) -> dict[Path, int]:
    """Each with its rank, or -1 for the whole job's."""
    found = {}
    for path in sorted(folder.iterdir()):
        if (match := _RANKS.fullmatch(path.name)) or path.name == WHOLE:
            found[path] = int(match[1]) if match else -1
    return found


def _begins_as_a_record(path: Path) -> bool:
    """One that was cut short does too."""
    try:
        with path.open("rb") as file:
            head = file.read(4096)
        return _START.startswith(zlib.decompressobj(wbits=31).decompress(head, len(_START)))
    except FileNotFoundError:  # another rank has just removed it
        return True
    except (OSError, zlib.error):
        return False


def prepare(folder: Path) -> dict[Path, int]:
    """Make the folder, or refuse it. Returns the files of an older record, with their ranks."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names, ours = sorted(os.listdir(folder)), _files(folder)
        others = [path.name for path in ours if not _begins_as_a_record(path)]
        if not ours and not any(map(_RANKS.fullmatch, names)):
            others += [name for name in names if not name.startswith(".") and name != WHOLE]
        if others:
            raise RecordError(
                f"{folder} holds {others[0]}, which is not a record. Name a new or empty folder."
            )
        if not os.access(folder, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        raise RecordError(
            f"A record cannot be written to {folder}: {error}. Name a folder of yours."
        ) from error
    return ours


def begin(folder: Path, record: RunRecord) -> None:
    """Replace an older record. The files of this job's other ranks are for them to replace."""
    older = prepare(folder)
    try:
        write(folder, record, has_ended=False)
        for path, rank in older.items():
            is_stale = rank == record.rank or not 0 <= rank < record.ranks
            if is_stale and path != _file_of(folder, record.rank, False):
                path.unlink(missing_ok=True)
    except OSError as error:
        raise RecordError(f"A record cannot be written to {folder}: {error}.") from error


def _write(path: Path, record: RunRecord) -> None:
    document = {"format": _FORMAT, "version": _VERSION, "record": to_data(record)}
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    temporary = path.with_name(f".record-{os.urandom(8).hex()}.part")
    try:
        temporary.write_bytes(gzip.compress(text.encode(), 6))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write(folder: Path, record: RunRecord, has_ended: bool) -> None:
    """A rank's file. A reader sees the old one or the new one, and never a part of either."""
    running = _file_of(folder, record.rank, False)
    # A process's start is known only to the second, and must not seem to come after this.
    _write(running, replace(record, written=max(time.time(), record.began) + 1))
    if has_ended:
        running.replace(_file_of(folder, record.rank, True))
        if all(_file_of(folder, rank, True).exists() for rank in range(record.ranks)):
            join(folder)


def join(folder: Path) -> None:
    """Replace the ranks' files by one. If that cannot be done, `read` will say why."""
    with suppress(RecordError, OSError):  # as when another rank is doing the same
        if ranks := [path for path, rank in _files(folder).items() if rank >= 0]:
            _write(folder / WHOLE, read(folder))
            for path in ranks:
                path.unlink(missing_ok=True)


def _read_file(path: Path) -> RunRecord:
    remedy = "Copy it again, or record the run again."
    try:
        with path.open("rb") as file:
            is_unpacked = file.peek(1).startswith(b"{")  # as some browsers leave a download
            text = (file if is_unpacked else gzip.GzipFile(fileobj=file)).read(_MOST_BYTES + 1)
    except EOFError as error:
        raise RecordError(f"{path} is cut short. {remedy}") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise RecordError(f"{path} is damaged, or is not a record: {error}. {remedy}") from error
    if len(text) > _MOST_BYTES:
        raise RecordError(
            f"{path} unpacks to more than {_MOST_BYTES >> 20} MiB. Record fewer steps."
        )
    if not text:
        raise RecordError(f"{path} is empty. {remedy}")
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise RecordError(f"{path} is not a record. Name the folder that --record was given.")
        if document.get("version") != _VERSION:
            raise RecordError(
                f"{path} has format version {document.get('version')!r:.20}, and this release "
                f"reads version {_VERSION}. Use the release that wrote it."
            )
        return from_data(document.get("record"))
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path} is damaged: {error}. {remedy}") from error


def read(path: Path) -> RunRecord:
    """The record of a whole job, from its folder or its one file."""
    try:
        if not path.exists():
            raise RecordError(f"There is no record {path}. Make one with `run --record {path}`.")
        records = [_read_file(file) for file in (_files(path) if path.is_dir() else [path])]
    except OSError as error:
        raise RecordError(f"{path} cannot be read: {error}.") from error
    if not records:
        raise RecordError(f"{path} holds no record. Name the folder that --record was given.")
    first, by_rank = records[0], {record.rank: record for record in records}
    is_one_job = len({(x.job, x.ranks, x.first_step) for x in records}) == 1
    skew = _CLOCK_SKEW * (len({record.host for record in records}) > 1)
    if not is_one_job or max(x.began for x in records) > min(x.written for x in records) + skew:
        raise RecordError(
            f"{path} mixes the files of different runs. Record into an empty folder, and copy "
            "into an empty one."
        )
    if -1 in by_rank:
        return by_rank[-1]
    if len(by_rank) < first.ranks:
        missing = next(rank for rank in range(first.ranks) if rank not in by_rank)
        raise RecordError(
            f"{path} has the files of {len(by_rank)} of the job's {first.ranks} ranks, and none "
            f"of rank {missing}. Copy the files of every host into one folder, and name that."
        )
    return merged([by_rank[rank] for rank in range(first.ranks)])
