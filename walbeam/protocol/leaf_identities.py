"""Puts the replica identities of a partitioned table's leaves into the Relation message of its root.

With `publish_via_partition_root`, a change names the root, but its old values follow the identity of the leaf that
holds the row. Before a leaf's first change, the publisher sends the root's Relation message and then the leaf's. Only a
TRUNCATE also has two such messages in a row. So the identities that a change may have are known, but not which one.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from walbeam.protocol.messages import without_encoding

_FULL, _BY_LEAF = b"fl"  # the second is walbeam's own: the columns' flags then list the leaves' identities
_IN_IDENTITY, _FULL_FLAG = 1, 2
_KEY_FLAGS = [1 << bit for bit in range(2, 8)]


class Identity(NamedTuple):
    columns: frozenset[int]  # by their places in the root's row
    full: bool


class _Layout(NamedTuple):
    identity_at: int
    flags_at: dict[bytes, int]  # by the column's name


def _layout(definition: bytes) -> _Layout:
    identity_at = definition.index(0, definition.index(0, 5) + 1) + 1
    at, flags_at = identity_at + 3, {}
    while at < len(definition):
        end = definition.index(0, at + 1)
        flags_at[definition[at + 1 : end]] = at
        at = end + 9
    return _Layout(identity_at, flags_at)


def _key(definition: bytes) -> frozenset[bytes] | None:
    """The names of the identity's columns, or None for FULL."""
    identity_at, flags_at = _layout(definition)
    names = frozenset(name for name, at in flags_at.items() if definition[at] & _IN_IDENTITY)
    return None if definition[identity_at] == _FULL else names


def leaf_identities(definition: bytes) -> list[Identity]:
    """The leaves' identities that `LeafIdentities.amend` has put into a Relation message."""
    definition = without_encoding(definition)
    if not definition or definition[(layout := _layout(definition)).identity_at] != _BY_LEAF:
        return []
    flags = [definition[at] for at in layout.flags_at.values()]
    found = {flag: frozenset(n for n, own in enumerate(flags) if own & flag) for flag in (_FULL_FLAG, *_KEY_FLAGS)}
    return [Identity(columns, flag == _FULL_FLAG) for flag, columns in found.items() if columns]


class LeafIdentities:
    """For one stream. It must be told of each Relation message and of what follows it, wanted or not."""

    def __init__(self) -> None:
        self._recent: list[bytes] = []  # the Relation messages since the last change
        self._keys: dict[bytes, dict[bytes, frozenset[bytes] | None]] = defaultdict(dict)  # by root, then by leaf

    def note_relation(self, definition: bytes) -> None:
        self._recent.append(definition)

    def note_truncate(self) -> None:
        self._recent.clear()

    def note_row_change(self) -> None:
        if len(self._recent) == 2:
            root, leaf = self._recent
            # With a column list, a leaf whose columns stand in another order than the root's is described wrongly.
            trusted = _layout(root).flags_at.keys() == _layout(leaf).flags_at.keys()
            self._keys[root[1:5]][leaf[1:5]] = _key(leaf if trusted else root)
        self._recent.clear()

    def amend(self, definition: bytes) -> bytes:
        """Give the message as it is, unless the table has leaves whose changes may lack its own identity."""
        if definition[1:5] not in self._keys:
            return definition
        identity_at, flags_at = _layout(definition)
        own, seen = _key(definition), set(self._keys[definition[1:5]].values())
        keys = sorted((key for key in seen if key and key <= flags_at.keys()), key=sorted)
        if not keys and None not in seen:  # these leaves take inserts only
            return definition
        if (own and all(own <= key for key in keys)) or (own is None and not keys):
            return definition
        amended = bytearray(definition)
        amended[identity_at] = _BY_LEAF if keys else _FULL
        for name, at in flags_at.items():
            flags = _FULL_FLAG * (None in seen)
            flags += sum(flag for flag, key in zip(_KEY_FLAGS, keys, strict=False) if name in key)
            # With more keys than flags, the table has no identity, and its first UPDATE or DELETE stops the stream.
            amended[at] = flags | _IN_IDENTITY if flags and len(keys) <= len(_KEY_FLAGS) else 0
        return bytes(amended)
