import json
import re
import signal
import socket
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_for
from walbeam.options import Conflict

STREAM_COUNTERS = [f"nstream_{name}" for name in ("writer", "file", "start", "stop", "commit", "abort")]


def status_when(pair, condition):
    return wait_for(lambda: (status := pair.walbeam.status()) and condition(status) and status, condition)


def test_status_follows_a_subscription_through_its_life(pair):
    pair.create('create table t (id int primary key); create table "[bold]" (id int primary key)')
    assert "no subscription named" in pair.walbeam("status", expect=2).stderr
    run = pair.walbeam.start("--max-parallel-workers", 0, "--spill-after", "1kB")
    pair.wait_streaming()
    pair.source.sql("insert into t select generate_series(1, 100)")
    status = status_when(pair, lambda status: status["changes_per_second"] and status["lag_seconds"] == 0)
    assert (status["state"], status["changes"]) == ("following", 100)
    assert status["process"].endswith(f":{run.pid}")
    assert status["tables"] == {"public.t": "ready", "public.[bold]": "ready"}
    assert {status["stats"][name] for name in [*STREAM_COUNTERS, *Conflict]} == {0}
    assert re.search(r"public\.\[bold\] +ready", pair.walbeam("status").stdout)

    large = pair.source.connect()
    large.execute("insert into t select generate_series(1000, 9000)")
    pair.source.sql("select pg_current_xact_id()")  # a commit has the log flushed
    status_when(pair, lambda status: status["spill_bytes"] and status["open_streams"] == 1)
    blocker = pair.target.connect(application_name="nightly report")
    blocker.execute("lock table t")
    large.commit()
    status = status_when(pair, lambda status: status["lock_waits"] and (status["lag_seconds"] or 0) >= 1)
    assert status["retained_wal_bytes"] >= status["lag_bytes"] > 0
    assert re.search(r"Lock wait +writer 0 waits .* \(nightly report\)", pair.walbeam("status").stdout)

    run.kill()
    status = status_when(pair, lambda status: not status["running"])
    assert (status["state"], status["writers"], status["lock_waits"], status["process"]) == ("stopped", [], [], None)
    assert status["lag_seconds"] >= 1

    blocker.rollback()
    pair.target.sql("insert into t values (1000)")
    lsn = re.search(r"walbeam skip (\S+)", pair.walbeam.sync(expect=3).stderr)[1]
    pair.walbeam("skip", lsn)
    shown = pair.walbeam("status").stdout
    assert re.search(rf"Conflicts +1 insert_exists\nWill skip +{lsn}\nLast error .*insert_exists", shown), shown

    for source in (None, pair.source.dsn_with(dbname="none"), pair.target.dsn):
        status = json.loads(pair.walbeam("status", "--json", env={"WALBEAM_SOURCE": source}).stdout)
        assert status["publisher_error"]
        assert (status["confirmed_lsn"], status["lag_bytes"], status["skip_lsn"]) == (None, None, lsn)


def test_status_shows_a_copy_and_a_failed_one_and_a_watch_ends_quietly(pair):
    pair.create("create table slow (id int primary key); create table refused (id int primary key)")
    pair.source.sql("insert into slow select generate_series(1, 500); insert into refused values (1); analyze")
    pair.target.sql("alter table refused add check (id > 1)")
    blocker = pair.target.connect()
    blocker.execute("insert into slow values (500)")
    run = pair.walbeam.start()
    run.wait_for_log("The copy of public.refused failed")
    status = status_when(pair, lambda status: "public.slow" in status["copies"])
    assert status["copies"]["public.slow"] == {"copied_rows": 0, "expected_rows": pytest.approx(500, abs=2)}
    assert status["state"] == "retrying"
    shown = pair.walbeam("status").stdout
    assert re.search(r"public.refused .* violates check constraint.*\npublic.slow +copying +0%: 0 of about", shown)

    watch = pair.walbeam.spawn("status", "--watch", "--json")
    output = pair.walbeam.directory / f"walbeam-{len(pair.walbeam.started) - 1}.out"
    watch.wait_for(output.read_text)
    blocker.rollback()
    pair.target.sql("alter table refused drop constraint refused_id_check")
    watch.wait_for(lambda: '"following"' in output.read_text())
    states = [json.loads(line)["state"] for line in watch.stop(signal.SIGINT).stdout.splitlines()]
    assert (states[0], states[-1]) == ("retrying", "following")
    run.stop(signal.SIGINT)


def test_a_run_that_waits_for_the_publisher_is_retrying_and_does_not_undo_a_drop(pair, make_proxy):
    pair.create("create table t (id int primary key)")
    proxy = make_proxy(pair.source)
    run = pair.walbeam.start(env={"WALBEAM_SOURCE": proxy.dsn})
    pair.wait_streaming()
    proxy.refuse()
    status = status_when(pair, lambda status: "Cannot connect to the publisher" in (status["last_error"] or ""))
    assert (status["state"], status["running"]) == ("retrying", False)
    assert "`walbeam run` waits for a server" in pair.walbeam("status").stdout
    pair.walbeam("drop")
    proxy.resume()
    assert "has been dropped" in run.wait(expect=2).stderr
    assert pair.source.slots() == []


def test_status_and_help_import_nothing_heavy(pair):
    pair.create("create table t (id int primary key)")
    pair.walbeam.sync()
    for arguments in (["--help"], ["run", "--help"], ["status"], ["status", "--json"], ["check"]):
        log = pair.walbeam(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        imported = set(re.findall(r"\| +(\w+)", log))
        assert "click" in imported
        assert not imported & {"apache_beam", "pyspark", "pyarrow", "numpy"}, arguments


def fetch(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}") as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def scrape(port):
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *(value for key, value in s.labels.items() if key != "subscription")): s.value for s in samples}


def test_metrics_health_and_json_logs(pair, make_proxy):
    pair.create("create table t (id int primary key)")
    proxy = make_proxy(pair.target)
    run = pair.walbeam.start("--metrics-port", 0, "--log-format", "json", env={"WALBEAM_TARGET": proxy.dsn})
    port = int(run.wait_for(lambda: re.search(r"on 127\.0\.0\.1, port (\d+)", run.log))[1])
    run.wait_for(lambda: fetch(port, "/health") == (200, "following\n"))
    assert fetch(port, "/other")[0] == 404

    pair.source.sql("insert into t select generate_series(1, 5000)")
    pair.wait_equal()
    metrics = scrape(port)
    assert metrics["walbeam_changes_total",] == 5000
    assert metrics["walbeam_tables", "ready"] == metrics["walbeam_streams_total", "commit"] == 1
    assert metrics["walbeam_retained_wal_bytes",] >= metrics["walbeam_lag_bytes",] >= 0
    status_when(pair, lambda status: [writer["xid"] for writer in status["writers"]] == [None, None])

    pair.target.sql("insert into t values (0)")
    pair.source.sql("insert into t values (0)")
    run.wait_for(lambda: fetch(port, "/health") == (503, "retrying\n"))
    assert scrape(port)["walbeam_conflicts_total", "insert_exists"] >= 1
    pair.target.sql("delete from t where id = 0")
    run.wait_for(lambda: fetch(port, "/health")[0] == 200)

    proxy.refuse()
    assert fetch(port, "/health") == (503, "unknown\n")
    assert scrape(port)["walbeam_healthy",] == 0
    records = [json.loads(line) for line in run.stop().stderr.splitlines()]
    assert {record["level"] for record in records} == {"INFO", "ERROR"}
    assert all(record["time"] and record["message"] for record in records)


def test_a_metrics_port_in_use_is_refused_before_anything_is_made(pair):
    pair.create("create table t (id int primary key)")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        errors = pair.walbeam.sync("--metrics-port", taken.getsockname()[1], expect=2).stderr
    assert "Give another --metrics-port" in errors
    assert pair.source.slots() == []
