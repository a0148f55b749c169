"""The way of a table from `init` to `ready`, with writes going on and things going wrong."""

import pytest

from tests.support.migration import (
    GATE,
    SMALL_RANGES,
    counter_table,
    load,
    shut,
    states,
    wait_leader_past_snapshot,
    wait_ready,
)

STATES = ["init", "copying", "copied", "waiting", "catching_up", "synced"]
# A table cannot leave its nth state while gate n is shut.
STATE_GATES = f"""
    create function hold() returns trigger language plpgsql
    as $$ begin perform public.gate(array_position(array{STATES}, old.state)); return new; end $$;
    create trigger hold before update on walbeam.tables for each row
        when (old.state <> new.state and old.state <> 'ready') execute function hold();
    alter table walbeam.tables enable always trigger hold"""
COPYING = STATES.index("copying") + 1


def make_tables(pair, name, rows=3000, keyless=False):
    pair.source.sql(counter_table(name, rows, keyless))
    pair.target.sql(counter_table(name, 0, keyless))


def start_with_one_table(pair, *options):
    make_tables(pair, "first", 100)
    pair.publish("for table first")
    run = pair.walbeam.start(*options, program=SMALL_RANGES)
    wait_ready(pair, run, "first")
    pair.target.sql(f"{GATE}; {STATE_GATES}")
    return run


def kill_at_gate(pair, run, waiting):
    """The statement that waits must not go through once the gate opens."""
    run.kill()
    pair.target.sql("select pg_terminate_backend(pid, 5000) from unnest(%s::int[]) pid", [waiting()])


def test_a_kill_in_each_state_loses_and_repeats_nothing(pair):
    run = start_with_one_table(pair)
    names = [f"killed_{state}" for state in STATES]
    for name in names:
        make_tables(pair, name, keyless=True)
        pair.target.sql(f"insert into {name} values (-1, 0)")

    with load(pair.source, "first", *names):
        for gate, (state, name) in enumerate(zip(STATES, names, strict=True), 1):
            with shut(pair.target, gate) as waiting:
                if gate > COPYING:
                    with shut(pair.target, COPYING):
                        pair.source.sql(f"alter publication pub add table {name}")
                        wait_leader_past_snapshot(pair, run, name)
                else:
                    pair.source.sql(f"alter publication pub add table {name}")
                run.wait_for(waiting)
                assert pair.walbeam.status()["tables"][f"public.{name}"] == state
                kill_at_gate(pair, run, waiting)
            assert (pair.target.count(name) > 1) == (state != "init")
            run = pair.walbeam.start(program=SMALL_RANGES)
            wait_ready(pair, run, name)
            assert (f"Copying public.{name}" in run.log) == (gate <= COPYING)
        run.kill()
    pair.walbeam.sync()

    for name in names:
        assert pair.target.run(f"delete from {name} where id = -1").rowcount == 1
    pair.assert_equal()
    assert pair.source.slots() == [pair.name]


@pytest.mark.parametrize("runner", ["direct", "spark"])
def test_a_first_copy_in_ranges_resumes_after_a_kill(each_pair, runner):
    pair = each_pair
    make_tables(pair, "small", 10)
    make_tables(pair, "large", 5000)
    pair.target.sql(f"{GATE}; alter table large add check (id not between 4000 and 4100 or gate(9))")
    pair.publish()

    with load(pair.source, "small", "large"):
        with shut(pair.target, 9) as waiting:
            run = pair.walbeam.start("--runner", runner, program=SMALL_RANGES)
            run.wait_for(waiting)
            wait_ready(pair, run, "small")
            assert 0 < pair.target.count("large") < 4900
            kill_at_gate(pair, run, waiting)
        log = pair.walbeam.sync("--runner", runner, program=SMALL_RANGES).stderr
    pair.walbeam.sync()

    assert "Resuming the copy of public.large" in log and "again" not in log
    pair.assert_equal()
    assert pair.source.slots() == [pair.name]


def test_ready_tables_flow_while_one_copy_is_blocked_and_another_fails(pair):
    run = start_with_one_table(pair)
    for name in ("blocked", "failing", "healthy"):
        make_tables(pair, name, 50)
    pair.target.sql("alter table blocked add check (gate(9)); alter table failing add constraint low check (id < 5)")

    with load(pair.source, "first", "blocked", "failing", "healthy"):
        with shut(pair.target, 9):
            pair.source.sql("alter publication pub add table blocked, failing, healthy")
            wait_ready(pair, run, "healthy")
            run.wait_for_log('violates check constraint "low"', times=2)
            pair.wait_confirmed()
            assert states(pair) == {"first": "ready", "healthy": "ready", "blocked": "copying", "failing": "copying"}
        wait_ready(pair, run, "blocked")
        run.stop()
        assert "public.failing" in pair.walbeam.sync(expect=3).stderr
        pair.target.sql("alter table failing drop constraint low")
    pair.walbeam.sync()

    pair.assert_equal()
    assert pair.source.slots() == [pair.name]


def test_a_failing_copy_ends_when_its_table_is_unpublished(pair):
    run = start_with_one_table(pair)
    pair.source.sql(counter_table("absent", 5) + "alter publication pub add table absent")
    run.wait_for_log("The target has no table public.absent")

    pair.source.sql("alter publication pub drop table absent")

    run.wait_for(lambda: states(pair) == {"first": "ready"} and pair.source.slots() == [pair.name])


def test_a_handover_waits_for_the_prepared_transactions_that_span_it(pair):
    run = start_with_one_table(pair, "--two-phase")
    make_tables(pair, "late")
    make_tables(pair, "later")

    with load(pair.source, "first", "late", "later", prepared=True):
        with shut(pair.target, COPYING):
            pair.source.sql("alter publication pub add table late")
            wait_leader_past_snapshot(pair, run, "late")
            pair.source.sql("""
                begin; insert into first values (-1, 0); insert into late values (-1, 0); prepare transaction 'long'""")
        run.wait_for(lambda: states(pair)["late"] == "catching_up")
        pair.wait_confirmed()
        assert states(pair)["late"] == "catching_up"
        run.kill()
        run = pair.walbeam.start()
        pair.source.sql("commit prepared 'long'")
        wait_ready(pair, run, "late")
        pair.source.sql("alter publication pub add table later")
        wait_ready(pair, run, "later")

    pair.wait_equal()
    run.wait_for(lambda: not pair.target.count("pg_prepared_xacts"))


def test_a_table_that_is_rewritten_during_the_round_is_copied_again(pair):
    make_tables(pair, "ahead", 10)
    make_tables(pair, "packed", 6000, keyless=True)
    pair.source.sql("delete from packed where id % 3 = 0")
    pair.target.sql(
        f"{GATE}; alter table ahead add check (gate(8)); alter table packed add check (id < 5000 or gate(9))"
    )
    pair.publish()

    with shut(pair.target, 9) as in_packed:
        with shut(pair.target, 8) as in_ahead:
            run = pair.walbeam.start("--max-sync-workers", "1", program=SMALL_RANGES)
            run.wait_for(in_ahead)
            pair.source.sql("vacuum full packed")
        run.wait_for_log("rewritten")
        run.wait_for(in_packed)
        assert not pair.source.sql("vacuum (full, skip_locked) packed")
        held = "select count(*) from pg_locks where relation = 'packed'::regclass and mode = 'AccessShareLock'"
        assert pair.source.value(held) == 1
    wait_ready(pair, run, "ahead", "packed")

    pair.assert_equal()


def test_without_copy_data_tables_start_as_ready(pair):
    make_tables(pair, "t", 10)
    pair.publish()
    pair.walbeam.sync("--no-copy-data")
    assert states(pair) == {"t": "ready"}

    pair.source.sql("insert into t values (11, 0)")
    pair.walbeam.sync()

    assert pair.target.column("select id from t") == [11]


def test_a_truncate_of_linked_tables_is_split_between_the_leader_and_the_catch_up(pair):
    run = start_with_one_table(pair)
    pair.both("create table child (id int references first)")
    pair.source.sql("insert into child values (1)")

    with shut(pair.target, STATES.index("copied") + 1) as waiting:
        pair.source.sql("alter publication pub add table child")
        run.wait_for(waiting)
        pair.source.each("truncate first, child", "insert into first values (7, 0); insert into child values (7)")

    pair.wait_equal(timeout=20)
