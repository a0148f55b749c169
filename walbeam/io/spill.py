"""Spill files: the segments of streamed transactions that wait for their commit, as immutable Arrow IPC files.

A file's name comes from the connection, the xid and a sequence number, so a task that runs twice writes the same file.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa

from walbeam.errors import PrerequisiteError, TransientError, WalbeamError
from walbeam.protocol.runs import HeldSegment

_FOLDER_NAME = re.compile(r"/walbeam-\w+-[0-9a-f]{16}$")
_SCHEMA = pa.schema([("sequence", pa.int64()), ("payload", pa.large_binary()), ("ages", pa.large_binary())])


def _file_systems() -> Any:
    import apache_beam as beam  # not a submodule: another thread may be loading the package, and they would deadlock

    return beam.io.filesystems.FileSystems


def spill_root(given: str | None) -> str:
    if given is None:
        return tempfile.gettempdir()
    return given if "://" in given else os.path.abspath(os.path.expanduser(given))


def check_root(root: str) -> None:
    if re.search(r"[*?[]", root):  # Beam would take it for a pattern, and never find the files to delete
        raise PrerequisiteError(f"The spill directory {root} has *, ? or [ in its name. Give another --spill-dir.")
    folder = new_folder_name(root, "check")
    create_folder(folder)
    remove_folder(folder)


def new_folder_name(root: str, name: str) -> str:
    return f"{root.rstrip('/')}/walbeam-{name}-{secrets.token_hex(8)}"


def create_folder(folder: str) -> None:
    """Only this user can read it. Object stores have no folders, and rules of their own."""
    try:
        if "://" in folder:
            _file_systems().get_filesystem(folder)
        else:
            Path(folder).mkdir(mode=0o700, parents=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PrerequisiteError(f"Cannot create the folder {folder}: {cause}. Give another --spill-dir.") from None


def remove_folder(folder: str) -> None:
    if not _FOLDER_NAME.search(folder):  # the name comes from the target, so it is not trusted to be a spill folder's
        return
    if "://" in folder:
        remove_files([folder + "/"])
    else:
        shutil.rmtree(folder, ignore_errors=True)


def files_matching(prefix: str) -> dict[str, int]:
    """The size of each file whose path starts with the prefix."""
    try:
        (found,) = _file_systems().match([prefix + "*"])
    except OSError:  # one was removed while they were listed
        return {}
    return {file.path: file.size_in_bytes for file in found.metadata_list}


def remove_matching(prefix: str) -> None:
    remove_files(files_matching(prefix))


def remove_files(paths: Iterable[str]) -> None:
    if chosen := list(paths):
        with contextlib.suppress(OSError):  # they may be gone already; the next start tries again
            _file_systems().delete(chosen)


def write(prefix: str, xid: int, segments: Sequence[HeldSegment]) -> list[HeldSegment]:
    """Move the segments' payloads to one file, and give references to them."""
    path = f"{prefix}-{xid}-{segments[0].sequence}.arrow"
    partial = f"{path}.{os.getpid()}"  # no reader ever sees a file that a second attempt is still writing
    try:
        with _create_private(partial) as file, pa.ipc.new_stream(file, _SCHEMA) as stream:
            for segment in segments:
                stream.write_batch(
                    pa.record_batch([[segment.sequence], [segment.payload], [segment.ages]], schema=_SCHEMA)
                )
        _file_systems().rename([partial], [path])
    except OSError as error:
        raise WalbeamError(
            f"Cannot write the spill file {path}: {error.strerror or error}. "
            "Free some space, give another --spill-dir, or run with --streaming off."
        ) from None
    return [segment._replace(payload=b"", ages=b"", path=path) for segment in segments]


def _create_private(path: str) -> IO[bytes]:
    if "://" in path:
        return cast(IO[bytes], _file_systems().create(path))
    Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # a cleaner of temporary files may have taken it
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def load(segments: Iterable[HeldSegment]) -> Iterator[HeldSegment]:
    """Give the segments with their payloads. Only one file is in memory at a time."""
    path, contents = "", {}
    for segment in segments:
        if segment.path and segment.path != path:
            path, contents = segment.path, _read(segment.path)
        yield segment._replace(**contents.pop(segment.sequence)) if segment.path else segment


def _read(path: str) -> dict[int, dict[str, Any]]:
    try:
        with _file_systems().open(path) as file:
            return {row["sequence"]: row for batch in pa.ipc.open_stream(file) for row in batch.to_pylist()}
    except (OSError, pa.ArrowInvalid) as error:
        raise TransientError(f"Cannot read the spill file {path}: {error}") from None
