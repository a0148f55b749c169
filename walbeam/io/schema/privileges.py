"""Gives the target's objects the publisher's owners and grants.

The statements come from the catalogs, since pg_dump's only suit a new object on a server that has every role and no
default privileges.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from walbeam.errors import PrerequisiteError
from walbeam.io.postgres.connections import Connection, quote
from walbeam.io.schema.objects import PUBLIC, DatabaseObject, Grant

log = logging.getLogger(__name__)
_MAINTAIN_SINCE = 170000
_GRANT_KEYWORDS = {
    **dict.fromkeys(["view", "materialized view", "foreign table"], "TABLE"),
    "server": "FOREIGN SERVER",
}
_DEFAULT_GRANTEES = """
    SELECT DISTINCT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END
    FROM pg_default_acl, aclexplode(nullif(defaclacl, '{}')) WHERE pg_get_userbyid(defaclrole) = current_user
    UNION SELECT current_user FROM pg_default_acl WHERE pg_get_userbyid(defaclrole) = current_user"""
_CLOSED_SCHEMA = """
    SELECT nspname FROM pg_namespace WHERE nspname = (parse_ident($1, false))[1]
        AND NOT has_schema_privilege($2::name, oid, 'CREATE')"""
_IS_DEFINER = "SELECT prosecdef FROM pg_proc WHERE oid = $1::regprocedure"


class Roles:
    """The target's roles, as walbeam's own role there sees them."""

    def __init__(self, target: Connection) -> None:
        to_become = "SET" if target.info.server_version >= 160000 else "MEMBER"
        rows = target.rows(
            """SELECT rolname, rolname = current_user, rolsuper, pg_has_role(oid, $1) AND pg_has_role(oid, 'USAGE')
               FROM pg_roles""",
            to_become,
        )
        self.own: str = next(name for name, is_own, _, _ in rows if is_own)
        self.existing: set[str] = {PUBLIC, *(row[0] for row in rows)}
        self.superusers: set[str] = {name for name, _, is_superuser, _ in rows if is_superuser}
        # It can give these an object, and go on using it.
        self.usable: set[str] = {name for name, _, _, is_usable in rows if is_usable}


class Privileges:
    """With `no_owner`, new objects stay with walbeam's role. A grant to a role that the target lacks is left out."""

    def __init__(self, source: Connection, target: Connection, no_owner: bool) -> None:
        self.roles = Roles(target)
        self._target = target
        self._no_owner = no_owner
        self._source_has_maintain = source.info.server_version >= _MAINTAIN_SINCE
        self._target_has_maintain = target.info.server_version >= _MAINTAIN_SINCE
        self._default_grantees = {name for (name,) in target.rows(_DEFAULT_GRANTEES)}

    def give_new(self, wanted: DatabaseObject) -> None:
        """For an object that this transaction has created, so that nobody can use it in between."""
        if wanted.owner is None:
            return
        owner = self._set_owner(wanted, self.roles.own)
        grants = wanted.grants
        if grants is not None and (wanted.has_changed_grants or self._default_grantees or _has_column(grants)):
            self._replace_grants(wanted, owner, self._grants(wanted, owner), {PUBLIC, *self._default_grantees})
        is_routine = wanted.kind in ("function", "procedure")
        if owner != wanted.owner and is_routine and self._target.value(_IS_DEFINER, wanted.identity):
            self._target.run(f"ALTER {wanted.sql} SECURITY INVOKER")
            log.warning("%s is SECURITY INVOKER on the target, as it would gain the rights of %s.", wanted.key, owner)

    def align(self, wanted: DatabaseObject, present: DatabaseObject, source_roles: Collection[str]) -> None:
        """For an object that is in use. Grants to walbeam's role, and to roles that only the target has, stay."""
        if present.owner is None:
            return
        owner = present.owner if wanted.in_extension else self._new_owner(wanted, present.owner)
        foreign = [
            grant
            for grant in present.grants or ()
            if grant.grantee not in (owner, present.owner)
            and (grant.grantee == self.roles.own or grant.grantee not in source_roles)
        ]
        grants = [*self._grants(wanted, owner), *foreign]
        if owner == present.owner and _rights(grants) == _rights(present.grants or ()):
            return
        with self._target.transaction():
            if owner != present.owner:
                self._set_owner(wanted, present.owner)
            if present.grants is not None:
                self._replace_grants(wanted, owner, grants, {grant.grantee for grant in present.grants})

    def _new_owner(self, wanted: DatabaseObject, present: str) -> str:
        return present if self._no_owner else wanted.owner or present

    def _set_owner(self, wanted: DatabaseObject, present: str) -> str:
        target, owner = self._target, self._new_owner(wanted, present)
        if owner == present:
            return owner
        if owner not in self.roles.usable:
            raise PrerequisiteError(
                f"The target cannot give the {wanted.key} to its owner {owner}. `walbeam check --copy-schema` gives "
                "the SQL for that role, or run with --no-owner."
            )
        change = f"ALTER {wanted.sql} OWNER TO {quote(owner)}"
        # Unless a superuser makes the change, the new owner must be allowed to create in the object's schema.
        is_checked = self.roles.own not in self.roles.superusers and "." in wanted.identity and wanted.kind != "schema"
        if is_checked and (schema := target.value(_CLOSED_SCHEMA, wanted.identity, owner)):
            right = f"CREATE ON SCHEMA {quote(schema)}"
            change = f"GRANT {right} TO {quote(owner)}; {change}; REVOKE {right} FROM {quote(owner)}"
        target.run(change)
        return owner

    def _grants(self, wanted: DatabaseObject, owner: str) -> list[Grant]:
        """The publisher's grants in the target's terms."""
        grants = []
        for grant in wanted.grants or ():
            grantee, grantor = (owner if role == wanted.owner else role for role in (grant.grantee, grant.grantor))
            if grantee in self.roles.existing and (grant.privilege != "MAINTAIN" or self._target_has_maintain):
                grants.append(grant._replace(grantee=grantee, grantor=grantor))
                # Before MAINTAIN was a privilege, a table's owner had it anyway.
                is_owners = grantee == owner and grant.privilege == "TRIGGER"
                if is_owners and self._target_has_maintain and not self._source_has_maintain:
                    grants.append(grants[-1]._replace(privilege="MAINTAIN"))
        return grants

    def _replace_grants(self, wanted: DatabaseObject, owner: str, grants: list[Grant], holders: set[str]) -> None:
        keyword = _GRANT_KEYWORDS.get(wanted.kind)
        subject = f"{keyword} {wanted.identity}" if keyword else wanted.sql
        revocation = f"REVOKE ALL ON {subject} FROM {', '.join(map(quote, {owner, *holders}))} CASCADE"
        self._target.run("; ".join([revocation, *self._grant_statements(subject, owner, grants)]))

    def _grant_statements(self, subject: str, owner: str, grants: list[Grant]) -> Iterator[str]:
        """In the publisher's order, which pg_dump shows. The owner stands in for a grantor that cannot act."""
        privileges = defaultdict(list)
        for grantee, privilege, grantable, column, grantor in grants:
            privileges[grantee, grantor, grantable].append(f"{privilege} ({quote(column)})" if column else privilege)
        for (grantee, grantor, grantable), listed in privileges.items():
            grant = f"GRANT {', '.join(listed)} ON {subject} TO {quote(grantee)}{' WITH GRANT OPTION' * grantable}"
            can_act = grantor != owner and grantor in self.roles.usable
            yield f"SET LOCAL ROLE {quote(grantor)}; {grant}; RESET ROLE" if can_act else grant


def _has_column(grants: Iterable[Grant]) -> bool:
    return any(grant.column for grant in grants)


def _rights(grants: Iterable[Grant]) -> set[Grant]:
    return {grant._replace(grantor="") for grant in grants}
