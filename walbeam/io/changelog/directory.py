"""The change log's directory. A file gets its name only once it is whole and durable. Readers pass over `_` names."""

from __future__ import annotations

import fcntl
import json
import os
import re
import secrets
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from walbeam.errors import PrerequisiteError, WalbeamError

FORMAT = 1
_MARKER, _STAGING, _COLUMNS = "_walbeam.json", "_staging", "_columns.json"
# What a file system or Spark would read as a separator, a pattern, a partition or a hidden name.
_UNSAFE = re.compile(r"^[_.]|[\x00-\x2c/:-@\[-^`{-\x7f]")


def table_folder(schema: str, table: str) -> str:
    return "/".join(_UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name) for name in (schema, table))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LogDirectory:
    def __init__(self, path: str) -> None:
        if "://" in path or not path.strip():
            raise PrerequisiteError(f"--change-log needs the path of a local or mounted directory, not {path!r}.")
        self.root = Path(os.path.abspath(os.path.expanduser(path)))
        self.staging = self.root / _STAGING

    @contextmanager
    def writing(self, kind: type[WalbeamError] = WalbeamError) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise kind(
                f"Cannot write the change log in {self.root}: {error.strerror or error}. Mend that and run again: "
                "nothing is lost."
            ) from None

    def create(self, subscription: str) -> str:
        """Start a log, and give the token by which `check` knows it."""
        with self.writing(PrerequisiteError):
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            others = {entry.name for entry in self.root.iterdir()} - {_MARKER, _STAGING, "lost+found"}
            if others or self._marker().get("subscription", subscription) != subscription:
                raise PrerequisiteError(f"{self.root} is in use. Give --change-log a new or empty directory.")
            self._make_folder(self.staging)
            token = secrets.token_hex(8)
            self._write_json(_MARKER, {"format": FORMAT, "subscription": subscription, "id": token})
            _sync(self.root.parent)
            return token

    def check(self, token: str) -> None:
        with self.writing(PrerequisiteError):
            marker = self._marker()
            if marker.get("format", FORMAT) != FORMAT:
                raise PrerequisiteError(
                    f"The change log in {self.root} has format {marker['format']}. Upgrade walbeam."
                )
            if marker.get("id") != token:
                raise PrerequisiteError(
                    f"{self.root} does not hold this subscription's change log, so going on would leave a gap. Mount "
                    "it, or if it has moved, give its new place with --change-log. docs/change-log.md tells how to "
                    "end a log."
                )
            self._make_folder(self.staging)

    def new_file(self) -> str:
        """Create an empty file that no reader sees, and give its name."""
        name = secrets.token_hex(12)
        (self.staging / name).touch(self._mode() & 0o666)
        return name

    def seal(self, staged: str) -> None:
        _sync(self.staging / staged)
        _sync(self.staging)

    def publish(self, staged: str, path: str) -> None:
        """Takes the place of a file that an earlier attempt has left at `path`."""
        final = self._inside(self.root, path)
        self._make_folder(final.parent)
        self._inside(self.staging, staged).replace(final)
        _sync(final.parent)

    def discard(self, staged: str) -> None:
        self._inside(self.staging, staged).unlink(missing_ok=True)

    def first_types(self, folder: str, types: Mapping[str, str]) -> dict[str, str]:
        """Give the type under which each of a table's columns was first logged. New columns get theirs from `types`."""
        path = f"{folder}/{_COLUMNS}"
        with (self.root / _MARKER).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            known = self._read_json(path)
            if types.keys() - known.keys():
                known = {**types, **known}
                self._write_json(path, known)
        return known

    def _inside(self, folder: Path, path: str) -> Path:
        """Names that were stored on the target are not trusted to stay within the log."""
        if os.path.isabs(path) or ".." in Path(path).parts:
            raise WalbeamError(f"walbeam.outbox_files names the file {path!r}, which is outside the change log.")
        return folder / path

    def _mode(self) -> int:
        return 0o750 if self.root.stat().st_mode & stat.S_ISGID else 0o700

    def _make_folder(self, folder: Path) -> None:
        if folder != self.root and not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(self._mode(), exist_ok=True)
            _sync(folder.parent)

    def _marker(self) -> dict[str, Any]:
        return self._read_json(_MARKER)

    def _read_json(self, path: str) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            try:
                return dict(json.loads((self.root / path).read_bytes()))
            except (ValueError, TypeError):
                raise PrerequisiteError(f"{self.root / path} is damaged. Restore it from a backup.") from None
        return {}

    def _write_json(self, path: str, content: Mapping[str, Any]) -> None:
        staged = self.new_file()
        (self.staging / staged).write_text(json.dumps(content, indent=1))
        self.seal(staged)
        self.publish(staged, path)
