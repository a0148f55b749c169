import pytest

SCHEMA = """
    create table accounts (id int primary key, balance int, note text);
    create table visits (account int, at timestamptz default now())"""


def small_transactions(count, start=0):
    return f"""do $$ begin for i in {start + 1}..{start + count} loop
        update accounts set balance = balance + i where id = i % 100; insert into visits values (i); commit;
    end loop; end $$"""


@pytest.mark.parametrize("streaming", ["off", "on", "parallel"])
def test_copy_then_follow(each_pair, streaming):
    pair, source = each_pair, each_pair.source
    pair.create(SCHEMA)
    source.sql("insert into accounts select g, 0, md5(g::text) from generate_series(0, 999) g")
    running = pair.walbeam.start("--streaming", streaming, "--spill-after", "64kB")
    pair.wait_equal()
    pair.wait_streaming()
    large = source.connect()
    large.execute("insert into accounts select g, g, 'new' from generate_series(1000, 30000) g")
    large.execute("savepoint s; delete from accounts where id > 2000")
    source.sql(small_transactions(200))
    pair.wait_equal()
    written_early = pair.target.value("select pg_relation_size('accounts') > 1000000")
    assert written_early == (streaming == "parallel") or pair.target.wait_for(
        "select pg_relation_size('accounts') > 1000000"
    )
    large.execute("rollback to s; update accounts set note = null where id % 3 = 0")
    large.commit()
    source.each("truncate visits", "delete from accounts where id < 50")
    pair.wait_equal()
    running.stop()
    status = pair.walbeam.status()
    routes = (status["stats"]["nstream_writer"] > 0, status["stats"]["nstream_file"] > 0)
    assert routes == (streaming == "parallel", streaming == "on")
    pair.walbeam("drop")
    assert source.slots() == []


def sql_decodings(pair):
    return pair.source.server.log_file.read_text().count("pg_logical_slot_get_binary_changes")


@pytest.fixture
def backlog_pair(each_pair):
    """A subscription that is not running, on a publisher that streams as late as by default."""
    each_pair.create(SCHEMA)
    each_pair.source.sql("insert into accounts select g, 0 from generate_series(0, 99) g")
    each_pair.walbeam.sync()
    for setting in ("logical_decoding_work_mem = '32MB'", "log_statement = 'all'"):
        each_pair.source.sql(f"alter database {each_pair.source.name} set {setting}")
    return each_pair


def test_a_backlog_of_small_transactions_is_read_through_sql(backlog_pair):
    pair, before = backlog_pair, sql_decodings(backlog_pair)
    pair.source.each("set synchronous_commit = off", small_transactions(100_000), "reset synchronous_commit")
    middle = pair.source.value("select pg_current_wal_insert_lsn()::text")
    pair.source.sql(small_transactions(10, 100_000))
    pair.walbeam("run", "--until", middle)
    assert sql_decodings(pair) >= before + 2
    assert pair.target.count("visits") == 100_000
    assert pair.source.value(
        "select confirmed_flush_lsn = %s from pg_replication_slots where slot_name = %s", [middle, pair.name]
    )
    pair.walbeam.sync()
    pair.assert_equal()
    assert pair.source.slots() == [pair.name]


def test_a_large_transaction_in_the_backlog_still_goes_to_a_writer(backlog_pair):
    pair, before = backlog_pair, sql_decodings(backlog_pair)
    pair.source.sql("insert into visits select generate_series(1, 400000)")
    running = pair.walbeam.start()
    pair.source.sql(small_transactions(10))
    pair.wait_caught_up()
    running.stop()
    pair.assert_equal()
    assert sql_decodings(pair) > before
    assert pair.walbeam.status()["stats"]["nstream_writer"] == 1


def test_several_writers_keep_dependent_blocks_in_order(pair, make_proxy):
    pair.create("create table t (id int primary key, v int)")
    pair.walbeam.sync()
    pair.source.sql("""do $$ begin for i in 0..599 loop
        insert into t select g, 0 from generate_series(i * 300, i * 300 + 299) g;
        if i % 200 = 199 then update t set v = v + 1 where id = 0; end if; commit;
    end loop; end $$""")
    running = pair.walbeam.start("--writers", "4", "--target", make_proxy(pair.target, 0.01).dsn)
    states = set()

    def complete():
        (state,) = pair.target.sql("select count(*), coalesce(max(id) + 1, 0), coalesce(max(v), 0) from t")
        states.add(state)
        return state[0] == 180_000

    running.wait_for(complete)
    assert all(count == end and count % 300 == 0 and updates == count // 60_000 for count, end, updates in states)
    assert pair.target.value("select count(*) from pg_stat_activity where application_name like 'walbeam writer%'") > 1
    pair.assert_equal()
