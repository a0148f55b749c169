"""Runs the statements of a schema change, and keeps a record of them."""

from __future__ import annotations

import psycopg

from walbeam.errors import WalbeamError
from walbeam.io.postgres.connections import Connection, describe, is_transient, quote
from walbeam.io.target import as_owner


class Obstacle(WalbeamError):
    """A schema change cannot be repeated. The message is a sentence or two, with the way out if it is a special one."""


class Executor:
    def __init__(self, target: Connection) -> None:
        self.target = target
        self.statements: list[str] = []  # those that have succeeded

    def run(self, statement: str, owner: str = "", schema: str = "") -> None:
        """With an `owner`, run it as that role, which may create in `schema` meanwhile."""
        try:
            if not owner or self.is_trusted(owner):
                self.target.run(statement)
            else:
                as_owner.run_as(self.target, owner, schema, [(statement, None)])
        except psycopg.Error as error:
            if is_transient(error) and not isinstance(error, psycopg.errors.UndefinedFile):
                raise
            raise Obstacle(f"The target says: {describe(error).rstrip('.')}. The statement: {statement}") from error
        self.statements.append(statement)

    def attempt(self, statement: str, owner: str = "", schema: str = "") -> Obstacle | None:
        """Give the failure, and leave the transaction usable."""
        try:
            with self.target.transaction():
                self.run(statement, owner, schema)
        except Obstacle as obstacle:
            return obstacle
        return None

    def is_trusted(self, role: str) -> bool:
        is_trusted = as_owner.is_trusted(self.target, role)
        if is_trusted is None:
            raise Obstacle(f"The target has no role {role}. Run there: CREATE ROLE {quote(role)};")
        return is_trusted
