"""Finds the publisher's rows that a target table lacks, where that table also has other subscriptions' rows.

Sums of hashes cannot show that, so both servers send each row's hash. These wait in temporary files, 8 bytes a row, in
buckets that are compared one at a time.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

_ROWS_OF_A_BUCKET = 200_000


def count_buckets(rows: int) -> int:
    return rows // _ROWS_OF_A_BUCKET + 1


def store_hashes(folder: Path, side: str, pieces: Iterable[tuple[int, bytes]]) -> None:
    """Each piece is a bucket's number, and some of its hashes as `int8send` gives them."""
    for bucket, hashes in pieces:
        with (folder / f"{side}-{bucket}").open("ab") as file:
            file.write(hashes)


def lacking_hashes(folder: Path, buckets: int, limit: int) -> list[int]:
    """Up to `limit` hashes that the publisher has more often than the target."""
    lacking: list[int] = []
    for bucket in range(buckets):
        sent, stored = (_load(folder / f"{side}-{bucket}") for side in ("publisher", "target"))
        lacking += sent - stored
        if len(lacking) >= limit:
            break
    # They were read in this machine's byte order, and sent in the network's.
    return [int.from_bytes(array("q", [each]).tobytes(), "big", signed=True) for each in lacking[:limit]]


def _load(path: Path) -> Counter[int]:
    return Counter(array("q", path.read_bytes() if path.exists() else b""))
