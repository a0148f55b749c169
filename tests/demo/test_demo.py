import re
import signal
import tempfile
from pathlib import Path

import psutil
import pytest


@pytest.fixture
def temporary():
    """A TMPDIR for the demo. Under root the servers' user has to reach it, which rules out tmp_path."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def assert_nothing_left(temporary):
    assert not list(temporary.glob("walbeam-*"))
    commands = [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if f"{temporary}/walbeam-" in command]


@pytest.mark.parametrize("runner", ["direct", "spark"])
def test_the_demo_replicates_verifies_and_cleans_up(walbeam, temporary, runner):
    unrelated = {"PGSSLMODE": "require", "WALBEAM_NAME": "mine"}
    result = walbeam("demo", "--runner", runner, env={"TMPDIR": temporary, **unrelated}, timeout=240)
    assert f"--runner {runner}" in result.stdout
    assert re.search(r"median of \d+ ms", result.stdout)
    assert re.search(r"500,000 rows .* visible \d+\.\d+ s after commit", result.stdout)
    assert "both sides equal" in result.stdout
    assert_nothing_left(temporary)


def test_a_terminated_demo_cleans_up(walbeam, temporary):
    demo = walbeam.spawn("demo", env={"TMPDIR": temporary})
    children = psutil.Process(demo.pid).children
    demo.wait_for(lambda: any(temporary.glob("walbeam-demo-*/run")) and len(children()) == 3, "walbeam run to start")
    assert demo.stop(signal.SIGTERM, expect=None).returncode != 0
    assert_nothing_left(temporary)


def test_the_demo_says_where_it_looked_for_postgresql(walbeam, tmp_path):
    assert "WALBEAM_PG_BIN" in walbeam("demo", env={"WALBEAM_PG_BIN": tmp_path}, expect=2).stderr
