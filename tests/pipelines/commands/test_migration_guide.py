"""Follows docs/migrating.md to the letter."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import wait_for
from walbeam.demo.servers import find_programs

GUIDE = Path(__file__).parents[3] / "docs" / "migrating.md"
SHAPE = """
    select indexdef from pg_indexes where schemaname = 'public' union all
    select pg_get_constraintdef(oid) from pg_constraint where contype = 'f' and connamespace = 2200 order by 1"""


def test_a_busy_database_moves_from_the_oldest_version_to_the_newest(old_pair, cleanup):
    pair, programs = old_pair, find_programs().directory
    naming, publish, run, compare, cut_over, clean_up = re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    pgbench = [programs / "pgbench", pair.source.dsn]
    subprocess.run([*pgbench, "--initialize", "--foreign-keys"], check=True, capture_output=True)
    pair.source.sql("alter table pgbench_history add id serial, replica identity full")
    pair.source.sql("create index on pgbench_accounts (bid)")
    application = cleanup.enter_context(subprocess.Popen([*pgbench, "--no-vacuum", "--rate=100", "--time=600"]))
    cleanup.callback(application.kill)
    written = pair.source.wait_for("select count(*) from pgbench_history")
    assert re.findall(r"(\w+)=", naming) == ["WALBEAM_SOURCE", "WALBEAM_TARGET"]  # the fixture has set these
    verified, stopped = (pair.walbeam.directory / name for name in ("verified", "stopped"))
    pause = f"touch {verified}; until test -e {stopped}; do sleep 0.1; done\n"
    path = os.pathsep.join([str(Path(sys.executable).parent), str(programs), os.environ["PATH"]])

    shell = pair.walbeam.spawn(
        publish + run + compare + pause + cut_over + clean_up,
        program=("bash", "-ec"),
        env={"PATH": path, "WALBEAM_PUBLICATION": None, "WALBEAM_NAME": None},
    )
    shell.wait_for(verified.exists, timeout=120)
    assert application.poll() is None and pair.target.count("pgbench_history") > written
    application.kill()
    wait_for(lambda: not pair.source.sql("select from pg_stat_activity where application_name = 'pgbench'"))
    stopped.touch()
    shell.wait()

    pair.assert_equal()
    assert pair.target.column(SHAPE) == pair.source.column(SHAPE)
    assert pair.target.value("select nextval('pgbench_history_id_seq') > max(id) from pgbench_history")
    assert not pair.source.slots() and not pair.target.value("select to_regnamespace('walbeam')")
