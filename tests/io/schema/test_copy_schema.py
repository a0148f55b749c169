import pytest

from tests.support.dumps import definitions
from tests.support.migration import GATE, counter_table, load, shut, states, use_pg_dump, wait_ready
from walbeam.demo.servers import find_programs

SHOP = """
    create schema "Odd ""one";  create schema kinds;
    create extension citext schema kinds;  create extension btree_gist;
    create type kinds.mood as enum ('sad', 'glad');
    create type kinds.spot as (x int, mood kinds.mood);
    create type kinds.span as range (subtype = float8);
    create function kinds.floor_price() returns int immutable language sql as 'select 0';
    create function kinds.is_price(int) returns bool immutable language plpgsql
        as $$ begin return $1 >= kinds.floor_price(); end $$;
    create domain kinds.price as int check (kinds.is_price(value));
    create text search configuration kinds.words (copy = simple);
    create function kinds.words(text) returns tsvector immutable language sql
        as $$ select to_tsvector('kinds.words', $1) $$;
    create function touch() returns trigger language plpgsql as $$ begin new.note = '100%'; return new; end $$;
    create sequence tickets start 500;
    create table customers (id serial primary key, mail kinds.citext unique, spots kinds.spot[], span kinds.span);
    create table "Odd ""one"."a.b|c" (
        id int generated always as identity, customer int not null references customers on delete cascade,
        price kinds.price, twice int generated always as (price * 2) stored, ticket int default nextval('tickets'),
        note text, during int4range, exclude using gist (customer with =, during with &&), code int not null);
    create unique index by_code on "Odd ""one"."a.b|c" (code);
    alter table "Odd ""one"."a.b|c" replica identity using index by_code;
    create index "on only" on "Odd ""one"."a.b|c" (lower(note)) where price > 0;
    create trigger touch before insert on "Odd ""one"."a.b|c" for each row execute function touch();
    create index on customers using gin (kinds.words(mail));
    create table states (state varchar(9) primary key check (state in ('it''s', 'b')));
    create index on states (state) where state not in ('a', 'b');
    create statistics pairs on id, mail from customers;
    alter table customers enable row level security;
    create policy own on customers using (id > 0);
    comment on table customers is 'who buys';  comment on column customers.mail is 'it''s theirs';
    comment on index "Odd ""one"."on only" is 'for search';
    create table events (id int, day int, customer int references customers, tag text, primary key (id, day),
        unique (tag, day, id)) partition by range (day);
    create table events_1 partition of events for values from (0) to (10);
    create table events_2 partition of events for values from (10) to (20) partition by hash (id);
    create table events_2a partition of events_2 for values with (modulus 2, remainder 0);
    create table events_2b partition of events_2 for values with (modulus 2, remainder 1);
    create index on events (tag);  alter index events_1_tag_idx rename to chosen_name;
    create table animals (id int primary key, name text default 'x' check (name <> ''));
    create table dogs (breed text, primary key (id)) inherits (animals);
    insert into customers (mail, spots, span) select g || '@X', array[(g, 'glad')::kinds.spot], '[1,2)'
        from generate_series(1, 20) g;
    insert into "Odd ""one"."a.b|c" (customer, price, code) select g, g, g from generate_series(1, 20) g;
    insert into events select g, g, g, 't' from generate_series(1, 19) g;
    insert into animals values (1);  insert into dogs values (2, 'rex', 'pug');"""
OBJECTS = """
    select relname::text from pg_class where relnamespace = 'public'::regnamespace
    union all select typname::text from pg_type where typnamespace = 'public'::regnamespace and typtype = 'e'
    union all select proname::text from pg_proc where pronamespace = 'public'::regnamespace"""
FOREIGN_KEYS = "select conname, convalidated from pg_constraint where contype = 'f' and connamespace = 2200"


@pytest.mark.parametrize(
    ("server", "by_root", "options"),
    [("publisher", False, []), ("old_publisher", True, []), ("publisher", True, ["--no-copy-data"])],
)
def test_the_target_gets_the_publishers_definitions(request, make_pair, server, by_root, options):
    pair = make_pair(request.getfixturevalue(server))
    use_pg_dump(pair)
    pair.source.sql(SHOP)
    pair.publish(f"for all tables with (publish_via_partition_root = {by_root})")

    log = pair.walbeam.sync("--copy-schema", *options).stderr

    assert definitions(pair.target, "--no-owner", "--no-acl") == definitions(pair.source, "--no-owner", "--no-acl")
    assert "Left out" not in log
    assert not pair.target.sql("select from pg_index where not indisvalid union all select from pg_publication")
    if options:
        assert pair.target.count("customers") == 0
    else:
        pair.assert_equal()


def test_only_what_is_published_and_missing_is_created(pair):
    use_pg_dump(pair)
    pair.source.sql("""
        create type size as enum ('s');  create type unrelated as enum ('u');
        create function unused() returns int language sql as 'select 1';
        create role reader replication login password 'reader-secret';
        create table "hidden.*" (id serial primary key);  create view seen as select * from "hidden.*";
        create table kept (id int primary key, n int);  create index on kept (n);
        create table owners (id int primary key, size size, secret text not null,
            twice int generated always as (id * 2) stored);
        create table pets (id int primary key default nextval('"hidden.*_id_seq"'), owner int references owners,
            hidden int references "hidden.*", kept int references kept);
        create policy theirs on pets to reader using (true);
        create table logs (id int primary key) partition by range (id);
        create table logs_old partition of logs for values from (0) to (10);
        create table logs_new partition of logs for values from (10) to (20);
        insert into kept values (1, 1);  insert into owners values (1, 's', 'a'), (2, 's', 'b');
        insert into pets values (1, 1, null, 1), (2, 2, null, 1);  insert into logs values (1), (11);
        grant select on kept, owners, pets, logs, logs_new to reader""")
    pair.target.sql("create type size as enum ('s', 'own'); create table kept (id int primary key, n int, own int)")
    pair.publish("for table kept, owners (id, size, twice) where (id < 2), pets, logs_new")
    pair.walbeam.env["WALBEAM_SOURCE"] = pair.source.dsn_with(user="reader", password="reader-secret")

    log = pair.walbeam.sync("--copy-schema").stderr

    tables = {"kept", "owners", "pets", "logs", "logs_new"}
    assert set(pair.target.column(OBJECTS)) == {"size", "hidden.*_id_seq", *tables, *(f"{t}_pkey" for t in tables)}
    assert pair.target.value("select enum_range(null::size)::text") == "{s,own}"
    assert pair.target.sql("select * from owners") == [(1, "s", None, 2)]
    assert dict(pair.target.sql(FOREIGN_KEYS)) == {"pets_owner_fkey": False, "pets_kept_fkey": True}
    for left_out in ("foreign key pets_hidden_fkey", "validation of the foreign key pets_owner_fkey", "policy theirs"):
        assert f"Left out the {left_out} on public.pets" in log
    pair.assert_equal("kept", "pets", "logs_new")


def test_later_tables_are_created_and_one_that_cannot_be_holds_up_no_other(pair):
    use_pg_dump(pair)
    pair.source.sql(f"""{counter_table("busy", 100)}
        create table parts (id int primary key, n int references busy) partition by list (id);
        create index on parts (n);  create table part_1 partition of parts for values in (1)""")
    pair.target.sql("create table squatter (); create index taken on squatter ((1))")
    pair.publish()
    run = pair.walbeam.start("--copy-schema")
    wait_ready(pair, run, "busy", "part_1")
    run.wait_for(lambda: not pair.target.count("walbeam.deferred"))

    pair.source.sql("""
        create table part_2 partition of parts for values in (2);  insert into parts values (2, null);
        create table clashing (id int constraint taken primary key);
        create table child (id int primary key, busy int references busy);  insert into child values (1, null)""")
    with load(pair.source, "busy"):
        wait_ready(pair, run, "part_2", "child")
        run.wait_for_log('cannot create public.clashing: relation "taken" already exists')
        pair.target.sql("drop table squatter")
        wait_ready(pair, run, "clashing")
        run.wait_for(lambda: not pair.target.count("walbeam.deferred"))
    pair.wait_equal()
    assert definitions(pair.target) == definitions(pair.source)


def test_indexes_are_built_after_the_copy_beside_the_stream_and_through_kills(pair):
    use_pg_dump(pair)
    pair.both(GATE.replace("language sql", "immutable language sql"))
    pair.source.sql(f"""{counter_table("busy", 100)} {counter_table("slow", 100)}
        create index gated on slow (gate(7 + 0 * n));  create table child (id int references slow)""")
    pair.publish()
    indexes = "select indexname from pg_indexes where tablename = 'slow' order by 1"

    with load(pair.source, "busy", "slow"):
        with shut(pair.target, 7) as waiting:
            run = pair.walbeam.start("--copy-schema")
            run.wait_for(waiting)
            run.kill()
            run = pair.walbeam.start("--until", "now")
            wait_ready(pair, run, "busy", "child")
            newest = pair.source.value("select max(id) from busy")
            run.wait_for(lambda: pair.target.value("select max(id) from busy") > newest)
            assert states(pair)["slow"] == "copied" and pair.target.count("slow")
            assert "gated" not in pair.target.column(indexes) and not pair.target.sql(FOREIGN_KEYS)
            reader = pair.target.connect()
            reader.execute("lock child in row exclusive mode")
        run.wait_for_log("The foreign key child_id_fkey on public.child could not be built")
        run.kill()
        reader.rollback()
    pair.walbeam.sync()

    pair.assert_equal()
    assert definitions(pair.target) == definitions(pair.source)


def test_pg_dump_is_checked_first_and_gets_no_password_as_an_argument(pair, tmp_path):
    pair.source.sql(counter_table("t", 3))
    pair.publish()
    pair.walbeam.env["WALBEAM_PG_BIN"] = tmp_path
    program, arguments = tmp_path / "pg_dump", tmp_path / "arguments"

    assert "none was found" in pair.walbeam.sync("--copy-schema", expect=2).stderr
    program.write_text("#!/bin/sh\necho 'pg_dump (PostgreSQL) 13.4'")
    program.chmod(0o700)
    assert "is version 13" in pair.walbeam.sync("--copy-schema", expect=2).stderr
    assert not pair.source.slots() and not pair.target.value("select to_regnamespace('walbeam')")

    program.write_text(f'#!/bin/sh\necho "$@" >> {arguments}\nexec {find_programs().directory}/pg_dump "$@"')
    pair.walbeam.sync("--copy-schema")
    pair.assert_equal()
    assert pair.source.name in arguments.read_text() and pair.source.server.password not in arguments.read_text()
