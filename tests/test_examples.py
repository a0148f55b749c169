"""Runs the examples, and the code in the library's pages."""

import re
import shlex
import subprocess
import sys

import pytest

import walbeam
from tests.support.library import ROOT, TOASTED, read_log, subscriber, sync
from tests.support.pair import PUBLICATION

CUSTOMERS = "create table customers (id int primary key, email text)"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def start_example(pair, name):
    arguments = (ROOT / "examples" / name, pair.source.dsn, pair.target.dsn, PUBLICATION, "now")
    return pair.walbeam.spawn(*arguments, program=(sys.executable,), env={"MASK_KEY": "key"})


def run_example(pair, name):
    start_example(pair, name).wait()


def test_importing_walbeam_loads_nothing_heavy():
    code = "import sys, walbeam; walbeam.RunOptions; print({'apache_beam', 'pyarrow', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert all(getattr(walbeam, name) for name in walbeam.__all__)
    assert not hasattr(walbeam, "Subscribr")


def test_a_subscriber_takes_paths_and_sizes_and_can_run_again(pair, tmp_path):
    pair.create(CUSTOMERS)
    again = subscriber(pair, until=" Now", streaming="on", spill_after="1kB", spill_dir=tmp_path / "spill")
    again.run()
    pair.source.sql("insert into customers select generate_series(1, 3000)")
    again.run()
    pair.assert_equal()
    assert not list((tmp_path / "spill").iterdir())
    with pytest.raises(walbeam.PrerequisiteError, match="not a NoneType"):
        sync(pair, None)


def test_mask_column(pair):
    pair.create("create table users (email text primary key, n int)")
    pair.source.sql("insert into users values ('ann@example.org', 1), ('bob@example.org', 2)")
    run_example(pair, "mask_column.py")
    (masked,) = pair.target.column("select email from users where n = 1")
    pair.source.sql("update users set n = 3 where n = 1; delete from users where n = 2")
    run_example(pair, "mask_column.py")
    assert re.fullmatch("[0-9a-f]{32}", masked)
    assert pair.target.sql("select * from users") == [(masked, 3)]


def test_an_example_that_is_misused_says_so(pair):
    example = (sys.executable, str(ROOT / "examples" / "mask_column.py"))
    arguments = (pair.source.dsn, pair.target.dsn, "typo")
    assert "MASK_KEY=" in pair.walbeam(*arguments, program=example, env={"MASK_KEY": ""}, expect=1).stderr
    assert "no publication" in pair.walbeam(*arguments, program=example, env={"MASK_KEY": "key"}, expect=1).stderr


def test_a_first_run_that_is_cut_off_still_binds_later_runs_to_its_step(pair):
    pair.create("create table users (email text primary key)")
    pair.source.sql("insert into users values ('ann@example.org')")
    with pair.source.connect() as unfinished:  # the slot waits for it
        unfinished.execute("select pg_current_xact_id()")
        first = start_example(pair, "mask_column.py")
        first.wait_for(pair.source.slots)
        first.kill()
    assert "through the step mask_email" in pair.walbeam.sync("--name", "masked", expect=2).stderr
    assert pair.target.count("users") == 0


def test_map_schema(pair):
    pair.source.sql("create table orders (id int primary key); create table items (id int primary key)")
    pair.target.sql("create schema archive; create table archive.shop_orders (id int primary key)")
    pair.target.sql("create table archive.items (id int primary key)")
    pair.publish()
    pair.source.sql("insert into orders values (1); insert into items values (2)")
    run_example(pair, "map_schema.py")
    pair.source.sql("insert into orders values (3); update items set id = 4")
    pair.walbeam.sync("--name", "archive")  # with the stored map
    assert pair.target.column("select id from archive.shop_orders order by 1") == [1, 3]
    assert pair.target.column("select id from archive.items") == [4]


def test_table_maps_that_would_lose_rows_are_refused(pair, monkeypatch):
    monkeypatch.setenv("WALBEAM_PG_BIN", str(pair.source.server.programs.directory))  # for pg_dump
    pair.create("create table a (id int primary key); create table b (id int primary key)")
    faults = {"Map a schema to a schema": {"public.a": "b"}, "own state": {"public": "walbeam"}}
    for message, table_map in {**faults, "sends both": {" Public.A": "public.b"}}.items():
        with pytest.raises(walbeam.PrerequisiteError, match=message):
            sync(pair, table_map=table_map)
    with pytest.raises(walbeam.PrerequisiteError, match=r"no table other\.a\. Create it\."):
        sync(pair, table_map={"public": "other"}, copy_schema=True)
    sync(pair)
    with pytest.raises(walbeam.PrerequisiteError, match="Keep the old entry"):
        sync(pair, table_map={"public": "other"})


def test_the_library_page(pair, monkeypatch, capsys):
    pair.both(CUSTOMERS)
    pair.target.sql("create schema archive; create table archive.customers (like customers including all)")
    pair.publish(name="shop")
    for name, value in pair.walbeam.env.items():
        monkeypatch.setenv(name, value)
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks("library.md", "python")):
        pair.source.sql("insert into customers values (%s, 'a@b')", [number])
        exec(block, names)
    assert pair.target.column("select email from customers order by id") == ["a@b", *["***@b"] * 4]
    assert pair.target.count("archive.customers") == 4
    assert re.search(r"read \d transactions", capsys.readouterr().out)

    def without_step(pipeline, ports):
        runs = pipeline | walbeam.Read(ports.backlog)
        batches = runs | walbeam.Dispatch(ports.spill_prefix) | walbeam.Plan()
        batches | walbeam.Apply(ports.sequencer, runs | walbeam.CommitSequence())

    pair.source.sql("insert into customers values (9, 'a@b')")
    with pytest.raises(walbeam.PrerequisiteError, match="leaves out the step"):
        walbeam.Subscriber(names["subscription"], names["options"], step=names["mask"], wiring=without_step).run()


# In a process of its own, since Spark's JVM outlives its session.
ON_SPARK = """
import os, sys, psycopg, pyarrow.compute as pc, walbeam
from pyspark.sql import SparkSession

spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", False).getOrCreate()
spark.conf.set("spark.sql.shuffle.partitions", 1)
source, target, driver = os.environ["WALBEAM_SOURCE"], os.environ["WALBEAM_TARGET"], os.getpid()

def shout(changes):
    assert (os.getpid() != driver) == (changes.operations[0].as_py() == "copy")
    return changes.replace(email=pc.utf8_upper(changes.rows["email"]))

subscription = walbeam.Subscription(source, target, name="walbeam")
walbeam.Subscriber(subscription, walbeam.RunOptions(until="now"), spark, step=shout).run()
exec(sys.argv[1])
with psycopg.connect(target) as connection:
    expected = connection.execute("select * from customers order by id").fetchall()
assert sorted(map(tuple, customers.collect())) == expected
"""


def test_the_change_log_page_with_a_step_on_a_given_spark_session(pair):
    pair.both(f"{CUSTOMERS}; create table other (id int primary key, email text)")
    pair.publish(name="shop")
    pair.walbeam.env["WALBEAM_NAME"] = "walbeam"
    pair.source.sql("insert into customers values (1, 'gone'); insert into other values (1, 'copied')")
    (command,) = blocks("change-log.md", "sh")
    pair.walbeam(*shlex.split(command)[1:])
    pair.walbeam("resync", "other")
    pair.source.each(
        f"truncate customers; insert into customers values (0, {TOASTED})",
        "insert into customers select n, 'x' || n from generate_series(1, 3000) n",
        "update customers set id = id where id = 0; update customers set id = -id where id = 5",
        "delete from customers where id % 7 = 1; update customers set email = null where id = 2",
    )
    (query,) = blocks("change-log.md", "python")
    local = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    pair.walbeam(query, program=(sys.executable, "-c", ON_SPARK), env=local, timeout=200)
    expected = pair.source.sql("select id, upper(email) from customers order by 1")
    assert pair.target.sql("select * from customers order by 1") == expected
    log = pair.walbeam.directory / "changes"
    assert [record["email"] for record in read_log(log, "other")] == [None, "copied", None, "COPIED"]

    pair.target.sql(*blocks("change-log.md", "sql"))
    assert "change_log" not in pair.target.value("select settings from walbeam.subscriptions")
