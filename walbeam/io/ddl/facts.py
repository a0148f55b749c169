"""What the publisher's catalog says of one object. `facts.sql` gives the details of each kind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any, NamedTuple

FACTS_QUERY = resources.files(__package__).joinpath("facts.sql").read_text()
PG_CLASS, PG_TYPE = 1259, 1247


class Address(NamedTuple):
    """The OIDs of a catalog and of a row in it, on the publisher. Only a column has a number."""

    catalog: int
    oid: int
    number: int = 0


class Grant(NamedTuple):
    grantee: str
    privilege: str
    grantable: bool


@dataclass(frozen=True)
class Facts:
    address: Address
    kind: str
    name: str
    schema: str = ""
    table: int = 0  # the relation that it is a part of
    owner: str = ""
    comment: str | None = None
    grants: frozenset[Grant] = frozenset()
    needs: tuple[Address, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, found: Mapping[str, Any]) -> Facts:
        plain = {name: found[name] for name in ("kind", "name", "schema", "table", "owner", "details") if name in found}
        return cls(
            Address(*found["address"]),
            comment=found.get("comment", found.get("details", {}).get("type_comment")),
            grants=frozenset(Grant(*grant) for grant in found.get("grants", ())),
            needs=tuple(Address(*need) for need in found.get("needs", ())),
            **plain,
        )

    def as_json(self) -> dict[str, Any]:
        # The value that a new column gives to old rows is data, which a step or a column list may keep from the target.
        details = {name: value for name, value in self.details.items() if name not in ("missing", "type_comment")}
        return {**vars(self), "grants": sorted(self.grants), "details": details}

    def as_stored(self) -> tuple[int, dict[str, Any]]:
        return self.whole.oid if self.whole else 0, self.as_json()

    def with_details(self, **changed: object) -> Facts:
        return replace(self, details={**self.details, **changed})

    def __getitem__(self, detail: str) -> Any:
        return self.details.get(detail)

    @property
    def oid(self) -> int:
        return self.address.oid

    @property
    def whole(self) -> Address | None:
        """The relation or the domain that it is a part of."""
        if self["domain"]:
            return Address(PG_TYPE, self["domain"])
        return Address(PG_CLASS, self.table) if self.table else None
