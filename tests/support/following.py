import re
import subprocess

from walbeam.demo.servers import find_programs

FOLLOW = ("--copy-schema", "--follow-ddl")


def dump_entries(database):
    """The entries of `pg_dump --schema-only`, with owners and grants, in no order, and without walbeam's own."""
    command = [find_programs().directory / "pg_dump", "--schema-only", "--no-publications", database.dsn]
    dump = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    entries = (entry.splitlines() for entry in re.split(r"^--\n-- Name: ", dump, flags=re.MULTILINE)[1:])
    texts = ("\n".join(x for x in lines if x and not x.startswith(("--", "\\", "SET default_"))) for lines in entries)
    return {text for text in texts if "walbeam" not in text}


def assert_same_definitions(pair):
    source, target = dump_entries(pair.source), dump_entries(pair.target)
    if pair.source.server.programs.major < pair.target.server.programs.major:
        # Newer versions name inherited NOT NULL constraints after the parent, and start with another schema public.
        source, target = (
            {
                re.sub(r"CONSTRAINT \w+_not_null ", "", entry)
                for entry in side
                if not re.match("(SCHEMA )?public;", entry)
            }
            for side in (source, target)
        )
    differences = [f"publisher: {entry}" for entry in source - target] + [f"target: {e}" for e in target - source]
    assert not differences, "\n\n".join(sorted(differences, key=lambda text: text.partition(" ")[2]))


def statements_in(script):
    """One for each line that is not indented, with the indented lines after it."""
    return [text for text in re.split(r"\n(?=\S)", script) if text.strip() and not text.startswith("--")]
