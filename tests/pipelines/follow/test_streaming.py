"""Which route a streamed transaction takes, and that each route gives the same rows."""

import pytest

from tests.support.replication import MANY, counters, flush_log, rows_from, subscribe, writers_in_transaction

TABLE = "create table t (id int primary key, v text)"


def routes(pair):
    counts = counters(pair.target)
    return counts.get("nstream_writer", 0), counts.get("nstream_file", 0)


def bulk_load(database, first):
    with database.connect(autocommit=True).cursor().copy("copy t from stdin") as copy:
        copy.write("".join(f"{n}\tloaded\n" for n in range(first, first + MANY)))


def test_the_more_cautious_mode_wins_and_auto_wants_a_bulk_load(pair):
    pair.create(TABLE)
    run = pair.walbeam.start("--no-copy-data", "--streaming", "Auto")
    pair.wait_streaming()
    # The stored mode, the mode in effect, and the routes of one COPY and one INSERT.
    steps = [("writer", "auto", (1, 1)), ("FILE", "on", (0, 2)), ("false", "off", (0, 0)), ("default", "auto", (1, 1))]
    for number, (stored, effective, expected) in enumerate(steps):
        pair.walbeam("set", f"streaming={stored}")
        run.wait_for(lambda mode=effective: run.log.rpartition("(streaming ")[2].startswith(mode))
        before = routes(pair)
        bulk_load(pair.source, 10000 * number)
        pair.source.sql(rows_from(10000 * number + 5000))
        pair.wait_confirmed()
        assert tuple(now - then for now, then in zip(routes(pair), before, strict=True)) == expected
    pair.assert_equal()


def test_interleaved_streams_share_the_writers_and_are_counted(each_pair):
    pair = each_pair
    pair.create(TABLE)
    run = pair.walbeam.start("--no-copy-data", "--max-parallel-workers", 2)
    pair.wait_streaming()
    sessions = [pair.source.connect() for _ in range(4)]
    for offset in (0, 5000):
        for number, session in enumerate(sessions):
            session.execute(rows_from(10000 * number + offset))
    pair.source.sql("insert into t values (-1, 'overtakes')")
    run.wait_for(lambda: pair.target.count("t") == 1 and writers_in_transaction(pair.target) == 2)
    for number, session in enumerate(sessions):
        session.rollback() if number % 2 else session.commit()
    flush_log(pair.source)
    pair.wait_confirmed()
    pair.assert_equal()
    stats = pair.walbeam.status()["stats"]
    names = ("writer", "file", "start", "stop", "commit", "abort")
    assert [stats[f"nstream_{name}"] for name in names] == [2, 2, 4, 4, 2, 2]


@pytest.mark.parametrize(
    ("sides", "options"),
    [("pair", ()), ("old_pair", ()), ("pair", ("--streaming", "on", "--spill-after", "16kB"))],
    ids=["writer", "old_publisher", "file"],
)
def test_savepoints_and_schema_changes_within_streams(request, sides, options):
    pair = request.getfixturevalue(sides)
    pair.both("create table beat ()")
    pair.source.sql(TABLE)
    pair.target.sql("create table t (id int primary key, v text, a int, b text, c int[])")
    pair.publish()
    run = pair.walbeam.start("--no-copy-data", "--disable-on-error", *options)
    pair.wait_streaming()
    session = pair.source.connect(autocommit=True)
    script = [
        f"begin; {rows_from(1)}",
        f"savepoint s1; alter table t add a int default 1; {rows_from(10000)}",
        f"savepoint s2; alter table t add b text default 'undone'; {rows_from(20000)}",
        f"savepoint s3; truncate t; {rows_from(30000)}",
        "rollback to s2; update t set a = id where id % 2 = 0",
        f"savepoint s4; savepoint s5; {rows_from(40000)}; release s5; delete from t where id < 500",
        f"rollback to s4; release s2; {rows_from(50000)}",
        "commit; insert into t values (-1, 'between', 5)",
        f"begin; alter table t add b text default 'undone'; {rows_from(60000)}",
        "rollback; insert into t values (-2, 'between', 6)",
        f"begin; {rows_from(70000)}; alter table t add c int[]; update t set a = 0, c = array[id]; commit",
    ]
    for step in script:
        session.execute(step)
        pair.source.sql("insert into beat default values")
        pair.wait_confirmed()  # so that the publisher has streamed it before it is undone
    pair.assert_equal()
    assert pair.target.count("t where b is not null") == 0
    assert "refuses" not in run.stop().stderr


def test_streams_spill_while_a_table_is_not_ready(pair):
    pair.create(TABLE)
    run = pair.walbeam.start()
    pair.wait_caught_up()
    pair.target.sql("create table late (id int check (id < 0))")
    pair.source.sql("create table late as select 1 as id")
    run.wait_for_log("check constraint")
    pair.source.sql(rows_from(1))
    pair.wait_equal("t")
    assert routes(pair) == (0, 1)


def test_a_held_transaction_starts_on_the_target_between_its_commit_and_its_last_segment(pair):
    slow_filter = "for table t where (length(md5(repeat('x', id % 2 + 20000))) > 0)"
    subscribe(pair, TABLE, publish=slow_filter)
    pair.source.sql("insert into t select n, repeat('x', 500) from generate_series(1, 60000) n")
    run = pair.walbeam.start("--streaming", "on")
    run.wait_for(lambda: writers_in_transaction(pair.target))
    pair.wait_confirmed()
    pair.assert_equal()
    assert routes(pair) == (0, 1)


def test_the_rest_of_a_lagging_writers_transaction_goes_to_files(pair, tmp_path):
    pair.create(f"{TABLE}; create table other (id int)")
    run = pair.walbeam.start("--no-copy-data", "--spill-dir", tmp_path, "--spill-after", "64kB")
    pair.wait_streaming()
    holder, session = pair.target.connect(), pair.source.connect()
    holder.execute("lock t")
    insert = "insert into t select n, repeat('x', 1500) from generate_series({}) n"
    session.execute(f"{insert.format('1, 1000')}; savepoint s; {insert.format('1001, 16000')}")
    pair.source.sql("insert into other values (1)")
    run.wait_for(lambda: pair.target.count("other") == 1, "the leader to read past the blocked writer")
    assert list(tmp_path.rglob("*.arrow"))
    session.execute(f"rollback to s; {insert.format('1001, 2000')}")
    session.commit()
    holder.rollback()
    pair.wait_confirmed()
    pair.assert_equal()
    assert routes(pair) == (1, 0)
    assert not list(tmp_path.rglob("*.arrow"))
