"""`--copy-schema` and `cutover` as the whole migration."""

import re

from tests.support.dumps import definitions
from tests.support.library import sync
from tests.support.migration import use_pg_dump
from tests.support.roles import act_as

ROLES = 'create role app; create role "Read ers"; create role deputy'
EVERYTHING = """
    create schema app authorization app;  grant usage on schema app to "Read ers", deputy;
    create extension citext;  create extension postgres_fdw;  create extension pgcrypto;
    revoke execute on function gen_salt(text) from public;
    create server elsewhere foreign data wrapper postgres_fdw;  grant usage on foreign server elsewhere to app;
    create user mapping for app server elsewhere options (user 'somebody');
    create type level as enum ('low', 'high');  alter type level owner to app;
    create cast (varchar as level) with inout as implicit;
    set role app;  set search_path = app, public;
    create table codes (code text primary key);
    create function is_known(text) returns bool language plpgsql stable
        as $$ begin return exists (select from codes where code = tidy($1)); end $$;
    create function tidy(text) returns text language sql immutable as 'select lower($1)';
    create function who(json default null) returns text language sql security definer as 'select current_user::text';
    revoke all on function who from public;  grant execute on function who to "Read ers";
    create domain positive as int;
    create table orders (id int generated always as identity primary key,
        code text constraint known check (is_known(code)), amount positive, wish varchar, mail citext,
        level level default 'low'::varchar, "system_user" text check ("system_user" <> ''));
    comment on constraint known on orders is 'in codes';
    grant select, update (wish) on orders to "Read ers";  grant insert on orders to deputy with grant option;
    grant usage on sequence orders_id_seq to deputy;
    create table events (at timestamptz, id int, primary key (at, id)) partition by range (at);
    create table events_1 partition of events for values from ('2020-01-01') to ('2021-01-01');
    create unlogged table cache (id serial primary key, order_id int references orders,
        twice int generated always as (id * 2) stored);
    create index on cache (order_id);
    create sequence lone;  create sequence unused;
    create view by_key as select orders.id, orders.code, count(*) from orders, codes group by orders.id;
    create materialized view totals as select count(*) as total from app.cache;  create unique index on totals (total);
    create view over_totals as select totals.total from totals;
    create materialized view doubled as select 2 * over_totals.total as total from over_totals;
    create materialized view empty as select 1 as one with no data;
    create aggregate total(int) (sfunc = int4pl, stype = int);
    create operator === (leftarg = int, rightarg = int, function = int4eq);
    create procedure nothing() language sql as '';
    create collation plain (locale = 'C');  create text search configuration words (copy = simple);
    create statistics pairs on code, amount from orders;
    create foreign table remote (id int) server elsewhere;
    alter default privileges in schema app grant select on tables to "Read ers";
    insert into codes select 'c' || g from generate_series(1, 3000) g;
    insert into orders (code, amount) values ('C1', -1), ('c2', 2);  insert into events values ('2020-02-02', 1);
    alter domain positive add constraint above_zero check (value > 0) not valid;
    set role deputy;  grant insert on app.orders to "Read ers";
    reset role;  reset search_path;
    create function on_ddl() returns event_trigger language plpgsql as 'begin end';
    create event trigger on_ddl on ddl_command_end execute function on_ddl();
    revoke execute on function pg_sleep(float8) from public;  grant select on pg_statistic to deputy;
    select lo_from_bytea(70001, 'old'), lo_from_bytea(70002, 'gone');
    select lo_from_bytea(70003, repeat('ab', 2200000)::bytea);
    alter large object 70001 owner to app;  grant select on large object 70001 to "Read ers";"""
LARGE_OBJECTS = """
    select oid, md5(lo_get(oid)), lomowner::regrole::text, coalesce(lomacl, acldefault('L', lomowner))::text
    from pg_largeobject_metadata order by 1"""
SETTINGS = """
    select setrole::regrole::text, unnest(setconfig) from pg_db_role_setting join pg_database d on d.oid = setdatabase
    where datname = current_database() order by 1, 2"""


def comparable(database):
    """PostgreSQL 14 has fewer keywords, and qualifies the columns of a view on one table."""
    return [
        re.sub(r"\w*totals\.", "", line.replace('"', "")) for line in definitions(database, "--quote-all-identifiers")
    ]


def run_advice(pair, *options):
    said = pair.walbeam("check", *options, expect=2).stdout
    for database, part in zip((pair.source, pair.target), said.split("On the target"), strict=True):
        database.each(*re.findall(r"^ {6}([A-Z].*;)$", part, re.MULTILINE))
    return said


def test_everything_moves_and_a_second_cutover_keeps_the_applications_writes(old_pair):
    pair, source, target = old_pair, old_pair.source, old_pair.target
    use_pg_dump(pair)
    pair.both(ROLES)
    source.sql(EVERYTHING)
    source.sql(f"""alter database {source.name} set search_path = "$user", app, public;
        alter role app in database {source.name} set work_mem = '7MB'""")
    target.sql("alter default privileges grant truncate on tables to deputy")
    pair.publish()

    assert "WARNING" not in pair.walbeam.sync("--copy-schema").stderr
    assert target.sql("select app.who(), has_function_privilege('deputy', 'app.who(json)', 'execute')") == [
        ("app", False)
    ]
    assert not target.value("select has_table_privilege('deputy', 'app.codes', 'truncate')")
    assert target.count("app.by_key") == 2 and target.sql(LARGE_OBJECTS) == source.sql(LARGE_OBJECTS)
    target.sql("alter default privileges revoke truncate on tables from deputy")

    source.sql(f"""set search_path = app, public;
        update orders set wish = 'for an old row';  insert into orders (code) values ('C3');
        insert into cache (order_id) values (1), (2);  select setval('lone', 50);
        select lo_put(70001, 0, 'new'), lo_unlink(70002), lo_from_bytea(70004, '');
        create view late as select 1 as one;  create index late_index on events (id);
        revoke select on orders from "Read ers";  alter table codes owner to deputy;  grant select on codes to app;
        comment on column orders.wish is 'later';  reset search_path;
        alter database {source.name} set default_transaction_read_only = on""")
    result = pair.walbeam("cutover")

    assert "WARNING" not in result.stderr and re.search(r"The cutover took \d+\.\d s", result.stdout)
    assert comparable(target) == comparable(source)
    pair.assert_equal(*source.tables(), "app.cache")
    assert target.sql(LARGE_OBJECTS) == source.sql(LARGE_OBJECTS)
    assert target.sql(SETTINGS) == [row for row in source.sql(SETTINGS) if "read_only" not in row[1]]
    assert target.sql("select nextval('app.lone'), nextval('app.cache_id_seq'), * from app.doubled") == [(51, 3, 4)]
    assert not target.value("select relispopulated from pg_class where relname = 'empty'")
    analyzed = target.column("select distinct tablename from pg_stats where schemaname = 'app'")
    assert set(analyzed) == {"codes", "orders", "events", "events_1", "cache", "totals", "doubled"}

    target.sql(f"""delete from app.cache;  select lo_put(70001, 0, 'own'), lo_unlink(70004);
        grant select on app.codes to "Read ers";  alter role app in database {target.name} reset work_mem""")
    written = [target.sql(query) for query in ("table app.cache", "table app.doubled", LARGE_OBJECTS, SETTINGS)]
    dump = definitions(target)
    pair.walbeam("cutover")
    assert [target.sql(query) for query in ("table app.cache", "table app.doubled", LARGE_OBJECTS, SETTINGS)] == written
    assert definitions(target) == dump

    target.sql("insert into app.cache values (9)")
    source.sql("insert into app.cache values (7); select lo_put(70001, 0, 'two'), lo_put(70003, 0, 'x')")
    said = pair.walbeam("cutover", expect=4).stdout
    assert "app.cache has other rows on the target" in said and "differ on the target: 70001." in said
    assert target.sql("select id, lo_get(70001), lo_get(70003, 0, 2) from app.cache") == [(9, b"own", b"xb")]


ALTERED_LATER = """
    create table t (id int generated always as identity primary key, code text not null unique,
        a int not null default 1, b int constraint gone check (b > 0), note text);
    create index old_name on t (a);  alter table t add constraint small check (a < 9) not valid;
    comment on column t.note is 'gone';  alter table t enable row level security;  create policy gone on t using (true);
    create policy mine on t using ((a = 1 and b = 1) or b = 2);
    create table tally (id serial primary key);  create unlogged table logged (id int primary key);
    create function count_it() returns trigger language plpgsql
        as 'begin insert into public.tally default values; return null; end';
    create table parts (id int primary key) partition by list (id);  create table part partition of parts default;
    create trigger always after insert on parts for each row execute function count_it();
    alter table parts enable always trigger always;  alter table part enable always trigger always;
    create function gone() returns int language sql security definer as 'select 1';  create view gone as select gone();
    create schema other;  create table other.t (a int primary key);  create view moved as select a from t;
    create view same as select t.a from t where a between 1 and 5 and b in (a, 2) and not (a + 1)::text = note;
    create aggregate total(int) (sfunc = int4pl, stype = int);  create sequence pooled;
    create table dropped (id int primary key references t);  create type size as enum ('s', 'l');
    alter view same alter a set default 1;  create table orphans (id int primary key references t);
    set session_replication_role = replica;  insert into orphans values (1);  reset session_replication_role"""
ALTERATIONS = """
    insert into parts values (1);  alter table logged set logged;  alter sequence pooled increment 50;
    alter table t replica identity using index t_code_key, cluster on t_pkey, validate constraint small,
        set (fillfactor = 70, toast.autovacuum_enabled = off), drop constraint gone, disable row level security,
        alter id set generated by default, alter a drop not null, alter a drop default, alter b set statistics 500,
        alter b set (n_distinct = 5), alter note set storage external, alter note set compression pglz;
    comment on column t.note is null;  alter index old_name rename to new_name;
    drop policy gone on t;  drop function gone cascade;  drop table dropped;  alter view same alter a drop default;
    alter sequence pooled owned by t.b;  alter type size add value 'm' before 'l';
    alter table other.t add b int, add c int"""
REDEFINITIONS = """
    alter policy mine on t using (a = 1 and (b = 1 or b = 2));  create or replace view moved as select a from other.t;
    create or replace aggregate total(int) (sfunc = int4mul, stype = int)"""


def test_what_the_publisher_alters_after_the_copy_is_brought_or_reported(old_pair):
    pair, source, target = old_pair, old_pair.source, old_pair.target
    use_pg_dump(pair)
    source.sql(ALTERED_LATER)
    pair.publish()
    pair.walbeam.sync("--copy-schema")
    source.sql(f"{ALTERATIONS}; {REDEFINITIONS}")
    target.sql("alter table tally set (fillfactor = 50); create index own on tally (id)")
    target.sql("alter type size add value 'm'; alter table other.t add c int, add b int")

    said = pair.walbeam("cutover", expect=4).stdout
    lacking = re.findall(r"^  the (.*), as the publisher defines it", said, re.MULTILINE)
    assert sorted(lacking) == [
        *("aggregate public.total(integer)", "order of the columns of other.t", "order of the values of public.size"),
        *("policy mine on public.t", "view public.moved"),
    ]
    assert "the validation of the table constraint orphans_id_fkey" in said
    assert target.column("select contype::text from pg_constraint where conname ~ '^dropped_.key|dropped_id_f'") == [
        "p"
    ]
    assert not target.value("select atthasdef from pg_attribute where attrelid = 'same'::regclass")
    assert target.value("select reloptions from pg_class where relname = 'tally'") == ["fillfactor=50"]
    target.sql(f"{REDEFINITIONS}; alter table tally reset (fillfactor); drop index own")
    target.sql("""drop table dropped;  alter table other.t drop c, add c int;
        drop type size;  create type size as enum ('s', 'm', 'l');
        delete from orphans;  alter table orphans validate constraint orphans_id_fkey""")
    source.sql("delete from orphans; insert into parts values (3)")
    without_views = "--exclude-table=same|moved"  # which 14 and 18 print in other words
    expected = definitions(source, without_views)
    pair.walbeam("cutover", "--reverse")
    assert definitions(target, without_views) == expected

    target.sql("insert into parts values (2)")
    pair.walbeam("cutover", "--source", target.dsn, "--target", source.dsn)
    assert definitions(source, without_views) == expected
    assert source.count("tally") == target.count("tally") == 3


SHOP = """
    create role app;  create role clerk;  create role web login in role clerk;
    create schema shop;  grant usage on schema shop to app, clerk;
    create function shop.who() returns text language sql security definer as 'select current_user::text';
    create sequence shop.tickets;
    create function shop.ticket() returns bigint language sql as $$ select nextval('shop.tickets') $$;
    create table shop.t (id serial primary key, by text default shop.who(), ticket int default shop.ticket(), file oid);
    create table shop.unpublished (id int);  create unlogged table shop.private (id int);
    alter function shop.who owner to app;  alter table shop.t owner to app;  grant select on shop.t to clerk;
    insert into shop.t (file) values (lo_from_bytea(70001, 'needed'));  select lo_from_bytea(70002, 'private')"""


def test_without_owners_no_function_gains_rights(pair):
    use_pg_dump(pair)
    pair.source.sql(SHOP)
    pair.publish("for table shop.t")
    assert 'CREATE ROLE "app";' in pair.walbeam.sync("--copy-schema", expect=2).stderr
    assert not pair.source.slots()

    assert "shop.who() is SECURITY INVOKER" in pair.walbeam.sync("--copy-schema", "--no-owner").stderr
    pair.walbeam("cutover")

    assert pair.target.sql("select prosecdef from pg_proc where proname = 'who'") == [(False,)]
    assert pair.target.tables() == ["shop.t"] and not pair.target.value("select to_regclass('shop.private')")
    assert pair.target.sql("select oid, shop.ticket() from pg_largeobject_metadata") == [(70001, 2)]


def test_the_advice_lets_a_role_that_is_no_superuser_keep_owners_and_grants(pair):
    use_pg_dump(pair)
    pair.source.sql(f"{SHOP}; alter schema shop owner to app; alter sequence shop.tickets owner to clerk")
    pair.source.sql("alter function shop.ticket owner to clerk; alter large object 70001 owner to app")
    pair.publish("for table shop.t")
    act_as(pair)
    pair.source.sql("grant app to mover; grant select on shop.tickets to mover")
    pair.target.sql(f"grant create on database {pair.target.name} to mover")

    said = run_advice(pair, "--copy-schema")
    assert 'CREATE ROLE "web" LOGIN;' in said and 'GRANT "clerk" TO "web";' in said and "--no-owner" in said
    pair.walbeam.sync("--copy-schema")
    pair.walbeam("cutover")

    only = ["--schema=shop", "--exclude-table=shop.unpublished", "--exclude-table=shop.private"]
    assert definitions(pair.target, *only) == definitions(pair.source, *only)
    pair.assert_equal("shop.t")


def test_a_schema_in_which_a_stranger_can_create_is_not_searched(pair):
    pair.create("""
        create schema open;  create role stranger;  grant create on schema open to stranger;
        create function is_small(numeric) returns bool language sql as 'select $1 < 10';
        create function fits(int) returns bool language plpgsql as 'begin return is_small($1); end';
        create table t (id int primary key check (fits(id)))""")
    pair.target.sql("""
        set role stranger;  create function open.is_small(int) returns bool language sql as 'select false';
        reset role""")
    pair.source.sql("insert into t values (1)")
    pair.walbeam.sync()
    pair.assert_equal()

    pair.target.sql("grant create on schema public to public")
    pair.source.sql("insert into t values (2)")
    assert "is_small(integer) does not exist" in pair.walbeam.sync(expect=None).stderr
    assert 'REVOKE CREATE ON SCHEMA "public" FROM PUBLIC;' in run_advice(pair)
    pair.walbeam.sync()
    pair.assert_equal()


def test_the_rows_that_an_extension_has_made_give_way_to_the_publishers(pair):
    pair.create("create extension citext; create table units (id int primary key, name text)")
    pair.both("insert into units values (1, 'metre'), (2, 'foot'); alter extension citext add table units")
    pair.both("""
        update pg_extension set extconfig = array['units'::regclass], extcondition = '{WHERE id > 100}'
        where extname = 'citext'""")
    pair.source.sql("update units set name = 'meter' where id = 1; insert into units values (101, 'theirs')")
    pair.target.sql("insert into units values (102, 'ours')")
    pair.walbeam.sync()
    assert pair.target.column("select name from units order by id") == ["meter", "foot", "theirs", "ours"]


UNSENT = """
    create table t (id int primary key);  insert into t values (1);  create view seen as table t;
    create unlogged table cache as select 1 as n;  select lo_from_bytea(70001, 'secret')"""


def test_a_cutover_under_writes_leaves_the_stream_able_to_go_on(pair):
    use_pg_dump(pair)
    pair.source.sql(f"""{UNSENT};  create domain positive as int;  alter table t add n positive;
        update t set n = -1;  alter domain positive add check (value > 0) not valid""")
    pair.publish()
    pair.walbeam.sync("--copy-schema", "--no-copy-data")
    pair.target.sql("insert into t values (1, -1)")
    writer = pair.source.connect()
    writer.execute("insert into cache values (2)")

    result = pair.walbeam("cutover", expect=2)
    assert "has an open write" in result.stderr and "lacks" not in result.stdout
    writer.execute("update t set id = 2")
    writer.commit()
    pair.walbeam("cutover")

    pair.assert_equal("t", "cache")
    assert definitions(pair.target) == definitions(pair.source)


def test_nothing_bypasses_a_step(pair, monkeypatch):
    use_pg_dump(pair)
    monkeypatch.setenv("WALBEAM_PG_BIN", pair.walbeam.env["WALBEAM_PG_BIN"])
    pair.source.sql(UNSENT)
    pair.publish()
    sync(pair, copy_schema=True, step=lambda changes: changes.rows)
    pair.walbeam("cutover")
    assert [pair.target.count(name) for name in ("seen", "cache", "pg_largeobject_metadata")] == [1, 0, 0]
