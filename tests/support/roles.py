"""Roles that are no superusers."""

PASSWORD = "plain-role-secret"


def act_as(pair, name="mover"):
    """Make a role with no rights on both servers, and have walbeam log in with it."""
    pair.both(f"create role {name} login password '{PASSWORD}'")
    pair.walbeam.secrets.append(PASSWORD)
    for variable, database in (("WALBEAM_SOURCE", pair.source), ("WALBEAM_TARGET", pair.target)):
        pair.walbeam.env[variable] = database.dsn_with(user=name, password=PASSWORD)
