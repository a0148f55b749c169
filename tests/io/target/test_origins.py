"""Each write carries an origin, which lets subscriptions run in both directions and in a chain."""

from tests.support.replication import MANY, prepare, prepared_count, rows_from

TABLE = "create table t (id int primary key, v text)"
WRITTEN_BY = """
    select distinct roname ~ '^walbeam:', timestamp from t, pg_xact_commit_timestamp_origin(t.xmin)
    left join pg_replication_origin using (roident) where id = %s"""


def test_writes_carry_the_publishers_position_and_commit_time(make_pair, tracking_server, make_server):
    pair = make_pair(make_server({"track_commit_timestamp": "on"}), tracking_server)
    pair.create(TABLE)
    pair.source.sql("insert into t values (0, 'copied')")
    pair.walbeam.start("--two-phase")
    pair.wait_caught_up()
    assert pair.target.value(WRITTEN_BY, [0]) is True
    for first, count, two_phase in ((1, 1, False), (10, MANY, False), (2, 1, True)):
        start = pair.source.lsn()
        if two_phase:
            prepare(pair.source, rows_from(first, count=count), "a")
        pair.source.sql("commit prepared 'a'" if two_phase else rows_from(first, count=count))
        pair.wait_confirmed()
        assert pair.target.sql(WRITTEN_BY, [first]) == [(True, pair.source.sql(WRITTEN_BY, [first])[0][1])]
        between = (
            "select max(remote_lsn) > %s::pg_lsn and max(remote_lsn) <= %s::pg_lsn from pg_replication_origin_status"
        )
        assert pair.target.value(between, [start, pair.source.lsn()])


def test_two_directions_do_not_loop(make_pair):
    forth = make_pair()
    back = make_pair(forth.target, forth.source)
    forth.both("create table t (id int, v text); alter table t replica identity full")  # an echo would add a row
    forth.publish()
    back.publish()
    back.walbeam.start("--origin", "none", "--two-phase", "--no-copy-data")
    back.wait_streaming()
    forth.source.sql(
        "select pg_replication_origin_create('third'); select pg_replication_origin_session_setup('third')"
    )
    forth.source.each("insert into t values (0, 'copied')", "select pg_replication_origin_session_reset()")
    forth.walbeam.start("--origin", "none", "--two-phase")
    forth.wait_caught_up()
    prepare(forth.source, rows_from(1), "a")
    forth.source.each("commit prepared 'a'", "update t set v = 'forth' where id = 1")
    back.source.each(rows_from(10000), "delete from t where id = 10000")
    for pair in (forth, back, forth):
        pair.wait_confirmed()
    forth.assert_equal("t")
    assert forth.source.count("t") == 2 * MANY
    assert [pair.target.value("select changes from walbeam.progress") for pair in (forth, back)] == [MANY + 1] * 2


def test_two_phase_cascades_over_three_servers(make_pair, tracking_server):
    upper = make_pair()
    lower = make_pair(upper.target, tracking_server)
    upper.create(TABLE)
    lower.target.sql(TABLE)
    lower.publish()
    lower.walbeam.start("--two-phase")
    lower.wait_streaming()
    upper.source.sql("insert into t values (0, 'copied')")
    upper.walbeam.start("--two-phase")
    for pair in (upper, lower):
        pair.source.wait_for("select two_phase from pg_replication_slots where slot_name = %s", [pair.name])
    prepare(upper.source, f"{rows_from(1)}; savepoint s; {rows_from(5000)}; rollback to s", "large")
    prepare(upper.source, rows_from(9000, count=1), "small")
    lower.walbeam.started[-1].wait_for(lambda: prepared_count(lower.target) == 2)
    assert lower.target.count("t") == 1
    upper.source.each("commit prepared 'large'", "rollback prepared 'small'")
    for pair in (upper, lower):
        pair.wait_confirmed()
        pair.assert_equal("t")
    assert (lower.target.count("t"), prepared_count(lower.target)) == (MANY + 1, 0)
    assert lower.target.sql("select table_name from walbeam.tables") == [("t",)]
