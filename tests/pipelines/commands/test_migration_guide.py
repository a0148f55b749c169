"""Follows docs/migrating.md to the letter."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import wait_for
from tests.support.dumps import definitions
from tests.support.migration import use_pg_dump
from walbeam.demo.servers import find_programs

GUIDE = Path(__file__).parents[3] / "docs" / "migrating.md"


@contextlib.contextmanager
def application(database):
    """It has written when the block starts, and has left the server when the block has ended."""
    command = [find_programs().directory / "pgbench", database.dsn, "--no-vacuum", "--rate=100", "--time=600"]
    before = database.count("pgbench_history")
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: database.count("pgbench_history") > before)
            yield
            assert process.poll() is None
        finally:
            process.kill()
    wait_for(lambda: not database.sql("select from pg_stat_activity where application_name = 'pgbench'"))


def test_a_busy_database_moves_from_the_oldest_version_to_the_newest_and_back(old_pair):
    pair, old, new, programs = old_pair, old_pair.source, old_pair.target, find_programs().directory
    naming, check, copy, cut_over, roll_back, clean_up = re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    naming = naming.replace("postgresql://old-host/shop", "$WALBEAM_SOURCE").replace(
        "postgresql://new-host/shop", "$WALBEAM_TARGET"
    )
    subprocess.run([programs / "pgbench", old.dsn, "--initialize", "--foreign-keys"], check=True, capture_output=True)
    old.sql("alter table pgbench_history add id serial; create index on pgbench_accounts (bid)")
    old.sql("create unlogged table cache as select 1 as n; select lo_from_bytea(70001, 'old')")
    use_pg_dump(pair)
    path = os.pathsep.join([str(Path(sys.executable).parent), str(programs), os.environ["PATH"]])
    how = {"program": ("bash", "-ec"), "env": {"PATH": path, "WALBEAM_NAME": None}}
    marks = pair.walbeam.directory

    def pause(name):
        return f"touch {marks}/{name}; until test -e {marks}/after-{name}; do sleep 0.1; done\n"

    with application(old):
        while (checked := pair.walbeam(naming + check, expect=None, **how)).returncode:
            advice = re.findall(r"^ {6}([A-Z].*;)$", checked.stdout.partition("On the target")[0], re.MULTILINE)
            assert advice, checked.output
            old.each(*advice)
        steps = naming + copy + pause("copy") + cut_over + pause("cutover") + roll_back + clean_up
        shell = pair.walbeam.spawn(steps, **how)
        shell.wait_for((marks / "copy").exists, timeout=120)
        written = old.count("pgbench_history")
        shell.wait_for(lambda: new.count("pgbench_history") > written)
    (marks / "after-copy").touch()
    shell.wait_for((marks / "cutover").exists, timeout=120)

    pair.assert_equal(*old.tables(), "cache")
    assert definitions(new) == definitions(old) and not old.slots()
    with application(new):
        new.sql("insert into cache values (2); select lo_put(70001, 0, 'new')")
        written = new.count("pgbench_history")
        shell.wait_for(lambda: old.count("pgbench_history") > written)
    (marks / "after-cutover").touch()
    shell.wait()

    pair.assert_equal(*old.tables(), "cache")
    assert old.value("select lo_get(70001)") == b"new"
    assert old.value("select nextval('pgbench_history_id_seq') > max(id) from pgbench_history")
    for database in (old, new):
        assert not database.slots() and not database.value("select to_regnamespace('walbeam')")
