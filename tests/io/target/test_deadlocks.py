"""Waits on the target that the server cannot see through, and prepared transactions that never commit."""

import pytest

# Only the target has the unique index, so transactions that are independent on the publisher collide there.
SCHEMA = "create table t (id int primary key, u int, filler text)"
WRITERS = "select count(*) from pg_stat_activity where datname = current_database() and application_name like %s"


@pytest.fixture
def pair(pair):
    pair.create(SCHEMA)
    pair.target.sql("create unique index on t (u)")
    return pair


def start(pair, *options):
    run = pair.walbeam.start("--disable-on-error", *options)
    pair.wait_caught_up()
    return run


def rows(first, count, u="null", width=1):
    return f"insert into t select i, {u}, repeat('x', {width}) from generate_series({first}, {first + count - 1}) i"


def open_stream(pair, first, u):
    """Give a transaction that has a writer, and that holds the value `u` on the target."""
    session = pair.source.connect()
    session.execute(f"{rows(first, 1, u)}; {rows(first + 1, 3000)}")
    pair.source.sql("select pg_logical_emit_message(true, 'flush', '')")
    pair.target.wait_for(f"{WRITERS} and backend_xid is not null", ["%stream writer%"])
    return session


@pytest.mark.parametrize(
    ("collider", "waiter"),
    [
        pytest.param(rows(10_000, 1, u=7), "writer 0", id="the leader waits for a lock"),
        pytest.param(f"{rows(10_000, 1, u=7)}; {rows(10_001, 3000)}", "stream writer 1", id="it waits for a commit"),
        pytest.param(
            f"{rows(10_000, 1, u=7)}; {rows(10_001, 30_000, width=1000)}", "stream writer 1", id="it waits for room"
        ),
    ],
)
def test_a_cycle_with_an_open_stream_is_broken(pair, collider, waiter):
    run = start(pair)
    holder = open_stream(pair, 1, u=7)
    pair.source.sql(collider)
    run.wait_for_log(f"Deadlock: {waiter} waits for a lock that stream writer 0 holds")
    pair.wait_equal()  # while the holder is still open
    holder.execute("update t set u = 8 where id = 1")
    holder.rollback()
    pair.wait_confirmed()
    pair.assert_equal()
    assert run.stop().stderr.count("Deadlock") == 1


def test_a_cycle_through_another_session_is_broken(pair):
    run = start(pair)
    holder = open_stream(pair, 1, u=7)
    locker = pair.target.connect(autocommit=True)
    locker.pgconn.send_query(b"begin; lock table t; commit")
    pair.target.wait_for("select count(*) from pg_locks where not granted")
    pair.source.sql(rows(10_000, 1))
    pair.wait_equal()
    holder.commit()
    pair.wait_equal()
    assert "Deadlock" in run.stop().stderr


def test_a_foreign_lock_is_shown_and_waited_for(pair):
    run = start(pair)
    locker = pair.target.connect(application_name="nightly report")
    locker.execute("lock table t")
    pair.source.sql(rows(1, 1))
    wait = f"waits for a lock held by pid {locker.info.backend_pid} (nightly report)"
    run.wait_for_log(wait)
    run.wait_for(lambda: wait in " ".join(pair.walbeam("status").stdout.split()))
    locker.rollback()
    pair.wait_equal()
    run.wait_for(lambda: "nightly report" not in pair.walbeam("status", "--json").stdout)
    assert "Deadlock" not in run.stop().stderr


def test_a_prepared_transaction_that_blocks_the_leader(pair):
    run = start(pair, "--two-phase")

    def collide(first, u):
        pair.source.sql(f"begin; {rows(first, 1, u)}; prepare transaction 'p'")
        pair.target.wait_for("select count(*) from pg_prepared_xacts where database = current_database()")
        pair.source.sql(rows(first + 1, 1, u))

    collide(1, u=7)
    run.wait_for_log("waits for a lock held by a prepared transaction")
    pair.source.sql("rollback prepared 'p'")
    pair.wait_confirmed()
    pair.assert_equal()

    collide(3, u=8)
    pair.source.sql("commit prepared 'p'")
    advice = run.wait(expect=3).stderr
    pair.target.sql(advice[advice.index("COMMIT PREPARED") :].split(";")[0])
    assert "insert_exists" in pair.walbeam.sync(expect=3).stderr
    pair.walbeam.sync("--on-conflict", "insert_exists=skip")
    assert pair.target.column("select id from t order by 1") == [2, 3]


def test_a_prepared_transaction_that_has_been_rolled_back_does_not_stop_the_stream(pair):
    """PostgreSQL 18 leaves out the large subtransactions of such a one, and the rest does not apply without them."""
    pair.walbeam.sync("--two-phase")
    pair.source.each(
        rows(0, 1),  # the sender has to know the table, or it notices the rollback and sends nothing
        f"begin; savepoint s; {rows(1, 3000)}; release s; update t set u = 1 where id = 1; prepare transaction 'p'",
        "rollback prepared 'p'",
        rows(1, 1),
    )
    pair.walbeam.sync("--streaming", "off")
    pair.assert_equal()


def test_a_prepared_transaction_and_the_leader_take_different_ones_of_equal_rows(pair):
    pair.both("create table twins (v int); alter table twins replica identity full")
    pair.source.sql("insert into twins values (1), (1), (1)")
    run = start(pair, "--two-phase")
    delete_one = "delete from twins where ctid = (select ctid from twins limit 1 for update skip locked)"
    pair.source.each(f"begin; {delete_one}; prepare transaction 'p'", delete_one, "commit prepared 'p'")
    pair.wait_confirmed()
    pair.assert_equal()
    run.stop()
