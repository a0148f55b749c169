"""CHECK constraints that the publisher's own rows can fail while they are on their way to the target."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from walbeam.io.postgres.connections import Connection, literal
from walbeam.io.schema.dependencies import CONSTRAINT, Dependencies
from walbeam.io.schema.dump import Address
from walbeam.io.source.publications import PublishedTable

_CHECKS = """
    SELECT c.oid, CASE conrelid WHEN 0 THEN 'DOMAIN ' || contypid::regtype ELSE 'TABLE ' || conrelid::regclass END,
        quote_ident(conname), convalidated, conislocal, coninhcount > 0
    FROM pg_constraint c WHERE contype = 'c' AND c.oid >= 16384
    ORDER BY coninhcount, c.oid"""
_TEXTS = "SELECT pg_get_constraintdef($1::oid), obj_description($1::oid, 'pg_constraint')"


class Check(NamedTuple):
    address: Address
    subject: str  # TABLE or DOMAIN, and its name, as SQL
    name: str  # as SQL
    is_valid: bool
    is_local: bool
    is_inherited: bool

    @property
    def rejects_old_rows(self) -> bool:
        """A domain checks each value that is read in, so it does so in the copy and at each UPDATE of such a row."""
        return self.subject.startswith("DOMAIN") and not self.is_valid

    @property
    def removal(self) -> str:
        return f"ALTER {self.subject} DROP CONSTRAINT IF EXISTS {self.name};"

    @property
    def validation(self) -> str:
        """It stays NOT VALID if the rows that it reads have changed, or if its domain is used in an array."""
        validation = f"ALTER {self.subject} VALIDATE CONSTRAINT {self.name}"
        return f"DO {literal(f'BEGIN {validation}; EXCEPTION WHEN check_violation OR feature_not_supported THEN END')};"

    def addition(self, connection: Connection) -> str:
        """Adds it as NOT VALID. `connection` leads to the database that it was read from."""
        ((definition, comment),) = connection.rows(_TEXTS, self.address[1])
        sql = f"ALTER {self.subject} ADD CONSTRAINT {self.name} {definition} NOT VALID;"
        subject = self.subject.removeprefix("TABLE ")
        return f"{sql} COMMENT ON CONSTRAINT {self.name} ON {subject} IS {literal(comment)};" if comment else sql


def read_checks(connection: Connection) -> list[Check]:
    """A table's own come before those that it inherits."""
    return [Check((CONSTRAINT, oid), *facts) for oid, *facts in connection.rows(_CHECKS)]


def checks_against_old_rows(source: Connection, target: Connection, among: Collection[Address]) -> list[Check]:
    """The target's domain checks that the publisher has as NOT VALID, at one of these addresses."""
    unchecked = {(c.subject, c.name) for c in read_checks(source) if c.rejects_old_rows and c.address in among}
    return [check for check in read_checks(target) if (check.subject, check.name) in unchecked] if unchecked else []


def lift_checks_against_old_rows(source: Connection, target: Connection, tables: Sequence[PublishedTable]) -> None:
    """For `--copy-schema`, whose cutover adds them again."""
    if any(check.rejects_old_rows for check in read_checks(source)):
        for check in checks_against_old_rows(source, target, Dependencies(source).needed(t.oid for t in tables)):
            target.run(check.removal)
