"""Replica and always triggers and rules see each change, in order. The others, and foreign keys, see none."""

from tests.support.replication import MANY, counters, rows_from, skip_next_refusal

TABLES = "create table t (id int primary key, v text); create table other (id int primary key, v text)"
AUDIT = """
    create table audit (number serial, what text);
    create function audit() returns trigger language plpgsql as $$ begin
        insert into public.audit (what)
        values (concat_ws(' ', tg_name, tg_op, coalesce(new.id, old.id), (select count(*) from public.other)));
        return null;
    end $$"""


def follow(pair, on_target, *options):
    pair.create(TABLES)
    pair.target.sql(f"{AUDIT}; {on_target}")
    pair.walbeam.sync("--no-copy-data", *options)


def seen(pair):
    return pair.target.column("select what from audit order by number")


def test_triggers_and_rules_see_each_change_in_order(pair):
    follow(
        pair,
        """create trigger replica after insert or update or delete on t for each row execute function audit();
           create trigger always before truncate on t execute function audit();
           create trigger ordinary after insert on t for each row execute function audit();
           alter table t enable replica trigger replica, enable always trigger always;
           alter table t add foreign key (id) references other;
           create rule noted as on delete to other do also insert into audit (what) values ('rule ' || old.id);
           alter table other enable replica rule noted""",
    )
    pair.source.each(
        f"{rows_from(1, count=2)}; {rows_from(11, 'other', 5)}; update t set v = 'a' where id = 1",
        "update t set v = 'b' where id = 1; delete from other where id < 13; delete from t where id = 1; truncate t",
        f"begin; {rows_from(100)}; savepoint s; {rows_from(9000)}; rollback to s; commit",
    )
    pair.walbeam.sync()
    pair.assert_equal()
    first = ["replica INSERT 1 0", "replica INSERT 2 0", "replica UPDATE 1 5", "replica UPDATE 1 5"]
    second = ["rule 11", "rule 12", "replica DELETE 1 3", "always TRUNCATE 3"]
    assert seen(pair) == [*first, *second, *(f"replica INSERT {n} 3" for n in range(100, 100 + MANY))]


def test_a_before_trigger_that_cancels_a_change_is_no_conflict(pair):
    follow(
        pair,
        """insert into t values (1, 'kept'), (2, 'kept');
           create trigger cancel before insert or update or delete on t for each row execute function audit();
           alter table t enable always trigger cancel""",
    )
    pair.source.each(rows_from(1, count=2), "update t set v = 'new' where id = 1", "delete from t where id = 2")
    pair.walbeam.sync()
    assert pair.target.column("select v from t") == ["kept", "kept"]
    assert seen(pair) == ["cancel INSERT 1 0", "cancel INSERT 2 0", "cancel UPDATE 1 0", "cancel DELETE 2 0"]
    assert not counters(pair.target)
    pair.target.sql("create or replace trigger cancel before update on t for each row execute function audit()")
    pair.target.sql("alter table t enable always trigger cancel")
    pair.source.sql(rows_from(2, count=1))
    pair.walbeam.sync("--on-conflict", "insert_exists=apply")
    assert pair.target.column("select v from t") == ["kept", "kept"], "the trigger also has a say in an overwrite"


def test_a_deferred_trigger_runs_at_the_end_of_its_own_transaction(pair):
    follow(
        pair,
        """create constraint trigger late after insert on t initially deferred for each row execute function audit();
           alter table t enable always trigger late; alter table audit add check (what !~ 'INSERT 3')""",
    )
    pair.source.each(*(f"{rows_from(n, count=1)}; {rows_from(n, 'other', 1)}" for n in range(1, 6)))
    pair.source.each("truncate other, t", rows_from(6, count=1))
    run = pair.walbeam.start()
    skip_next_refusal(pair, run)
    assert seen(pair)[:2] == ["late INSERT 1 1", "late INSERT 2 2"]
    pair.wait_confirmed()
    assert seen(pair)[2:] == ["late INSERT 4 3", "late INSERT 5 4", "late INSERT 6 0"]


def test_a_trigger_that_is_added_while_running_sees_unfolded_changes(pair):
    pair.create(TABLES)
    pair.target.sql(
        f"""{AUDIT}; drop table t; create table t (id int primary key, v text) partition by range (id);
            create table low partition of t for values from (0) to (100)"""
    )
    pair.walbeam.start("--no-copy-data", "--disable-on-error")
    pair.wait_streaming()
    watch = """create trigger late after insert or delete on {0} for each row execute function audit();
               alter table {0} enable replica trigger late"""
    for first, change in ((0, "select"), (100, "create table high partition of t default;" + watch.format("high"))):
        pair.target.sql(change)
        pair.source.sql(f"{rows_from(first, count=3)}; delete from t")
        pair.wait_confirmed()
    assert seen(pair) == [f"late {operation} {n} 0" for operation in ("INSERT", "DELETE") for n in (100, 101, 102)]
    pair.target.sql("truncate audit;" + watch.format("low"))
    pair.source.sql(f"{rows_from(1, count=3)}; delete from t")
    pair.wait_confirmed()
    assert len(seen(pair)) == 6
