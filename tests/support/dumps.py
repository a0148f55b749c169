import subprocess

from walbeam.demo.servers import find_programs


def definitions(database, *options):
    """The lines of `pg_dump --schema-only`, with owners and grants unless the options say otherwise."""
    command = [find_programs().directory / "pg_dump", "--schema-only", "--no-publications", "--exclude-schema=walbeam"]
    dump = subprocess.run([*command, *options, database.dsn], capture_output=True, check=True)
    return [line for line in dump.stdout.decode().splitlines() if line and not line.startswith(("--", "\\"))]
