"""The workloads. Loads run as loops inside the publisher, which is several times faster than a client."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.model import (
    CHANGE_LOG,
    DUMP,
    FLOORS,
    FOUR_WRITERS,
    LAUNCH,
    NATIVE,
    ONE_WRITER,
    SPARK,
    STEP,
    WALBEAM,
    Method,
    Workload,
)

Scaled = Callable[[int], int]

EVENTS = "create table events (id bigint primary key, account int, amount numeric(12,2), at timestamptz, note text);"
PGBENCH = """
    create table pgbench_branches (bid int primary key, bbalance int, filler char(88));
    create table pgbench_tellers (tid int primary key, bid int, tbalance int, filler char(84));
    create table pgbench_accounts (aid int primary key, bid int, abalance int, filler char(84));
    create table pgbench_history (tid int, bid int, aid int, delta int, mtime timestamp, filler char(22));"""
SHOP = """
    create table customers (id int primary key, email text unique, city int, orders int);
    create table orders (id int primary key, reference text unique, customer int, status text, at timestamptz);
    create table order_lines (order_id int, line int, product int, quantity int, primary key (order_id, line));
    create index on customers (city);
    create index on orders (customer);
    create index on order_lines (product);"""


def each(count: int, body: str) -> str:
    """`count` transactions, in which `i` counts from 1."""
    return f"do $loop$ begin for i in 1..{count} loop {body}; commit; end loop; end $loop$"


def scattered(count: int, of: str = "i") -> str:
    """A number from 1 to `count` that jumps about as `of` counts, and repeats only after `count` steps."""
    return f"(({of})::bigint * 15485863 % {count} + 1)::int"


def event(i: str = "i") -> str:
    return f"{i}, {i} % 1000, {i} % 100000 * 0.01, to_timestamp(1700000000 + {i}), 'payment received for order ' || {i}"


def events(count: int, table: str = "events") -> str:
    return f"insert into {table} select {event()} from generate_series(1, {count}) i;"


def many_tables(count: int) -> str:
    return "".join(EVENTS.replace("events", f"events_{number}") for number in range(count))


def pgbench(count: int, accounts: int) -> dict[str, object]:
    rows = f"""
        insert into pgbench_branches select i, 0 from generate_series(1, 10) i;
        insert into pgbench_tellers select i, (i - 1) / 10 + 1, 0 from generate_series(1, 100) i;
        insert into pgbench_accounts select i, (i - 1) / 100000 + 1, 0, '' from generate_series(1, {accounts}) i;"""
    transaction = f"""
        declare
            account int := 1 + floor(random() * {accounts});
            teller int := 1 + floor(random() * 100);
            branch int := 1 + floor(random() * 10);
            delta int := floor(random() * 10001) - 5000;
        begin
            update pgbench_accounts set abalance = abalance + delta where aid = account;
            update pgbench_tellers set tbalance = tbalance + delta where tid = teller;
            update pgbench_branches set bbalance = bbalance + delta where bid = branch;
            insert into pgbench_history values (teller, branch, account, delta, current_timestamp);
        end"""
    return {"schema": PGBENCH, "rows": rows, "load": [each(count, transaction)], "changes": 4 * count}


def shop(count: int, customers: int) -> dict[str, object]:
    rows = f"insert into customers select i, i || '@example.com', i % 500, 0 from generate_series(1, {customers}) i"
    transaction = f"""
        insert into orders values (i, md5(i::text), {scattered(customers)}, 'new', now());
        insert into order_lines values (i, 1, {scattered(5000)}, 1), (i, 2, {scattered(4999)}, 2);
        update customers set orders = orders + 1 where id = {scattered(customers)};
        update orders set status = 'paid' where id = (i + 1) / 2"""
    return {"schema": SHOP, "rows": rows, "load": [each(count, transaction)], "changes": 5 * count}


def mixed(count: int, rows: int) -> dict[str, object]:
    """Transactions that each insert one event and update another."""
    transaction = f"""
        insert into events values ({event(f"(i + {rows})")});
        update events set amount = amount + 1 where id = {scattered(rows)}"""
    return {"schema": EVENTS, "rows": events(rows), "load": [each(count, transaction)], "changes": 2 * count}


def keyed(count: int, columns: str, key: str, value: Callable[[str], str]) -> dict[str, object]:
    """Transactions that each insert one row and update an earlier one, found by a key of another type."""
    transaction = f"""
        insert into items values ({value("i")}, 0, 'item number ' || i);
        update items set stock = stock + 1 where ({key}) = ({value("((i + 1) / 2)")})"""
    schema = f"create table items ({columns}, stock int, note text, primary key ({key}))"
    return {"schema": schema, "load": [each(count, transaction)], "changes": 2 * count}


def prepares(count: int, overlap: int) -> Iterator[str]:
    """Each transaction commits once `overlap` more have been prepared."""
    for number in range(1, count + overlap + 1):
        if number <= count:
            yield f"begin; insert into events values ({event(str(number))}); prepare transaction '{number}'"
        if number > overlap:
            yield f"commit prepared '{number - overlap}'"


def headline(n: Scaled) -> Iterator[Workload]:
    usual = (NATIVE, WALBEAM, LAUNCH, SPARK, FLOORS)
    extended = (*usual, STEP, CHANGE_LOG)
    workload = partial(Workload, group="headline", variants=usual, in_mean=True, goal=2, schema=EVENTS)
    count = n(200_000)
    yield workload("pgbench", f"{count:,} pgbench transactions", variants=extended, **pgbench(count, n(1_000_000)))
    count = n(400_000)
    load = [each(count, f"insert into events values ({event()})")]
    yield workload("inserts", f"{count:,} single-row inserts", load=load, changes=count)
    load = [each(count, f"update events set amount = amount + 1 where id = {scattered(1000)}")]
    title = f"{count:,} single-row updates of 1,000 hot rows"
    yield workload("hot-updates", title, rows=events(1000), load=load, changes=count)
    count = n(80_000)
    title = f"{count:,} transactions over 3 tables with secondary and unique indexes"
    yield workload("indexed", title, **shop(count, n(50_000)))
    count = n(2_000_000)
    yield workload("big-insert", f"One insert of {count:,} rows", load=[events(count)], changes=count, goal=1.5)
    count = n(1_000_000)
    load = ["update events set amount = amount + 1"]
    yield workload(
        "big-update", f"One update of {count:,} rows", rows=events(count), load=load, changes=count, goal=1.2
    )
    count = n(4_000_000)
    title = f"Initial copy of {count:,} rows"
    yield workload("copy", title, rows=events(count), changes=count, method=Method.COPY, goal=1.5, variants=extended)
    count, rows = n(10_000), n(40_000)
    change = f"""
        if i % 5 = 0 then delete from events where id = {scattered(rows)};
        else update events set amount = amount + 1 where id = {scattered(rows)};
        end if"""
    yield workload(
        "identity-full",
        f"{count:,} changes to {rows:,} rows with `REPLICA IDENTITY FULL` and no index",
        rows=events(rows),
        source_only="alter table events replica identity full",
        target_only="alter table events drop constraint events_pkey",
        load=[each(count, change)],
        changes=count,
        goal=10,
        in_mean=False,
    )


def latency(n: Scaled) -> Iterator[Workload]:
    workload = partial(Workload, group="latency", schema=EVENTS, variants=(NATIVE, WALBEAM))
    count = n(2_000_000)
    for mode, goal in (("parallel", 1), ("on", 2)):
        yield workload(
            f"commit-{mode}",
            f"Commit of {count:,} rows until visible, streaming `{mode}`",
            method=Method.LARGE_COMMIT,
            load=[events(count)],
            changes=count,
            goal=goal,
            walbeam_options=("--streaming", mode),
            native_options={"streaming": mode},
        )
    count = n(250)
    yield workload(
        "small-commits",
        f"{count:,} small commits, about 50 a second",
        method=Method.SMALL_COMMITS,
        load=[f"insert into events values ({event(str(number))})" for number in range(1, count + 1)],
        changes=count,
        variants=(NATIVE, WALBEAM, SPARK),
    )
    yield workload("idle", "Idle", method=Method.IDLE, variants=(WALBEAM, SPARK))


def shapes(n: Scaled) -> Iterator[Workload]:
    workload = partial(Workload, group="wide", goal=1)
    count = n(140_000)
    usual = mixed(count, n(100_000))
    widened = "alter table events alter account type bigint"  # a type that differs rules the binary format out
    yield workload("text", "Text format", target_only=widened, native_options={"binary": "false"}, **usual)
    for name, columns, key, value in (
        ("uuid", "id uuid", "id", lambda i: f"md5({i}::text)::uuid"),
        ("text", "id text", "id", lambda i: f"'item/' || md5({i}::text)"),
        (
            "composite",
            "tenant int, kind text, id bigint",
            "tenant, kind, id",
            lambda i: f"{i} % 97, 'k' || {i} % 5, {i}",
        ),
    ):
        yield workload(f"{name}-keys", f"Primary key: {name}", **keyed(count, columns, key, value))
    count = n(60_000)
    columns = ", ".join(f"c{number} {'int' if number % 2 else 'text'}" for number in range(1, 100))
    values = ", ".join(f"i + {number}" if number % 2 else "'value ' || i" for number in range(1, 100))
    transaction = f"insert into wide values (i, {values}); update wide set c1 = c1 + 1 where id = (i + 1) / 2"
    schema = f"create table wide (id int primary key, {columns})"
    yield workload("columns", "100 columns", schema=schema, load=[each(count, transaction)], changes=2 * count)
    schema = "create table documents (id int primary key, version int, body jsonb, attachment text)"
    body = "jsonb_build_object('id', i, 'name', md5(i::text), 'tags', array[i, 2, 3], 'at', jsonb_build_object('x', i))"
    noise = "(select string_agg(md5(i || '/' || part), '') from generate_series(1, 200) part)"
    for name, title, count, attachment in (
        ("jsonb", "jsonb values", n(100_000), "null"),
        ("toast", "TOAST values of 6 kB, unchanged by the updates", n(15_000), noise),
    ):
        transaction = f"""
            insert into documents values (i, 0, {body}, {attachment});
            update documents set version = version + 1, body = body || '{{"seen": true}}' where id = (i + 1) / 2"""
        yield workload(name, title, schema=schema, load=[each(count, transaction)], changes=2 * count)
    count = n(200_000)
    load = [each(count, f"delete from events where id = {scattered(2 * count)}")]
    yield workload("deletes", "Deletes", schema=EVENTS, rows=events(2 * count), load=load, changes=count)


def circumstances(n: Scaled) -> Iterator[Workload]:
    workload = partial(Workload, group="wide", goal=1)
    count, tables = n(100_000), n(500)
    transaction = f"""
        execute format('insert into events_%s values (%s)', i % {tables}, $${event("$1")}$$) using i;
        execute format('update events_%s set amount = amount + 1 where id = $1', (i + 1) / 2 % {tables})
            using (i + 1) / 2"""
    title = f"Changes spread over {tables:,} tables"
    yield workload("tables", title, schema=many_tables(tables), load=[each(count, transaction)], changes=2 * count)
    trigger = """
        create function pass() returns trigger language plpgsql as 'begin return new; end';
        create trigger pass before insert or update on events for each row execute function pass();
        alter table events enable replica trigger pass"""
    usual = mixed(n(100_000), n(100_000))
    yield workload("row-by-row", "Row by row, because of a replica trigger", target_only=trigger, **usual)
    two_phase = {"walbeam_options": ("--two-phase",), "native_options": {"two_phase": "true"}, "schema": EVENTS}
    for name, title, count, overlap in (
        ("two-phase", "Two-phase commits, one at a time", n(7_000), 0),
        ("two-phase-overlap", "Two-phase commits that overlap", n(2_000), 1),
    ):
        yield workload(name, title, load=list(prepares(count, overlap)), changes=count, **two_phase)
    yield workload("far-publisher", "Round trips of 20 ms to the publisher", source_round_trip=0.020, **usual)
    count = n(100_000)
    yield Workload(
        "far-target",
        f"{count:,} small transactions with round trips of 5 ms to the target",
        group="writers",
        variants=(ONE_WRITER, FOUR_WRITERS),
        target_round_trip=0.005,
        **mixed(count, n(200_000)),
    )
    waiting = """
        create function stored(id bigint) returns bool language plpgsql
            as 'begin if id % 50 = 0 then perform pg_catalog.pg_sleep(0.001); end if; return true; end';
        alter table events add check (stored(id))"""
    yield Workload(
        "slow-target",
        f"{count:,} single-row inserts into a target that waits 1 ms for every 50 rows",
        group="writers",
        variants=(ONE_WRITER, FOUR_WRITERS),
        schema=EVENTS,
        target_only=waiting,
        load=[each(count, f"insert into events values ({event()})")],
        changes=count,
    )


def sync(n: Scaled) -> Iterator[Workload]:
    workload = partial(Workload, group="sync")
    tables = n(1_000)
    yield workload(
        "small-tables",
        f"Initial copy of {tables:,} tables of 100 rows",
        schema=many_tables(tables),
        rows="".join(events(100, f"events_{number}") for number in range(tables)),
        changes=100 * tables,
        method=Method.COPY,
        goal=2,
    )
    count = n(4_000_000)
    yield workload(
        "verify",
        f"`walbeam verify` of {count:,} equal rows",
        schema=EVENTS,
        rows=events(count),
        changes=count,
        method=Method.VERIFY,
        variants=(WALBEAM, SPARK),
    )


def whole_database(n: Scaled) -> Iterator[Workload]:
    customers, orders, lines = n(200_000), n(1_000_000), n(2_000_000)
    schema = """
        create table customers (id uuid, email text, name text, since timestamptz);
        create table orders (id uuid, customer uuid, status text, total numeric(12,2), at timestamptz);
        create table order_lines (id uuid, order_id uuid, product int, quantity int, note text);"""
    rows = f"""
        insert into customers select md5('c' || i)::uuid, md5('e' || i) || '@example.com', 'customer ' || i,
            to_timestamp(1600000000 + i) from generate_series(1, {customers}) i;
        insert into orders select md5('o' || i)::uuid, md5('c' || {scattered(customers)})::uuid, 'paid',
            i % 100000 * 0.01, to_timestamp(1700000000 + i) from generate_series(1, {orders}) i;
        insert into order_lines select md5('l' || i)::uuid, md5('o' || {scattered(orders)})::uuid, i % 5000, i % 7,
            'line ' || i from generate_series(1, {lines}) i;
        alter table customers add primary key (id), add unique (email);
        alter table orders add primary key (id), add foreign key (customer) references customers;
        alter table order_lines add primary key (id), add foreign key (order_id) references orders;
        create index on orders (customer);
        create index on order_lines (order_id);"""
    count = customers + orders + lines
    yield Workload(
        "whole-database",
        f"A database of {count:,} rows with random uuid keys, with its indexes and foreign keys",
        "whole-database",
        schema=schema,
        rows=rows,
        changes=count,
        method=Method.WHOLE_DATABASE,
        goal=1.2,
        variants=(DUMP, WALBEAM, LAUNCH),
        walbeam_options=("--copy-schema",),
    )


def catalog(scale: float) -> list[Workload]:
    def scaled(count: int) -> int:
        return max(2, round(count * scale))

    groups = (headline, latency, shapes, circumstances, sync, whole_database)
    return [workload for group in groups for workload in group(scaled)]
