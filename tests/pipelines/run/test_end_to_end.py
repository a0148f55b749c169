import subprocess
import sys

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


@pytest.mark.parametrize("options", [(), ("--writers", 2)])
def test_a_target_with_room_for_one_writer_gets_one(make_pair, make_server, options):
    target = make_server()
    target.configure({"max_active_replication_origins" if target.programs.major >= 18 else "max_replication_slots": 1})
    target.restart()
    pair = make_pair(target=target)
    pair.create("create table t (id int primary key, v text)")
    pair.walbeam.sync("--no-copy-data")
    pair.source.sql("""do $$ begin for i in 0..399 loop
        insert into t select g, repeat('x', 200) from generate_series(i * 50, i * 50 + 49) g; commit;
    end loop; end $$""")
    log = pair.walbeam.sync("--streaming", "off", *options).stderr
    assert ("one writer" in log) == bool(options)
    pair.assert_equal()


def test_the_publisher_can_start_before_beam_is_loaded():
    check = "import sys, walbeam.cli, walbeam.pipelines.run.subscriber; sys.exit('apache_beam' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
