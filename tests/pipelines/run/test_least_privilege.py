import re
from pathlib import Path

import pytest

from tests.support.roles import act_as

MANUAL = Path(__file__).parents[3] / "docs" / "commands.md"


def documented_grants(side):
    return re.search(rf"```sql\n(-- On the {side}\n.*?)```", MANUAL.read_text(), re.DOTALL)[1]


def test_everything_works_with_the_manuals_grants_and_no_superuser(pair):
    if pair.target.server.programs.major < 15:
        pytest.skip("PostgreSQL 14 cannot grant session_replication_role")
    pair.both("""
        create schema shop; create table shop.orders (id serial primary key, note text);
        create table shop.lines (id int primary key, order_id int references shop.orders)""")
    pair.publish()
    pair.source.sql("insert into shop.orders (note) select 'old' from generate_series(1, 1000)")
    act_as(pair, "walbeam")
    pair.source.sql(documented_grants("publisher"))
    pair.target.sql(documented_grants("target"))
    options = ("--writers", 2, "--two-phase")
    pair.walbeam("check", *options)

    run = pair.walbeam.start(*options)
    pair.wait_streaming()
    pair.source.each(
        "insert into shop.lines select g, 1 from generate_series(1, 5000) g",
        "update shop.orders set note = 'new' where id < 500",
        "delete from shop.orders where id > 900",
    )
    pair.wait_equal()
    assert pair.walbeam.status()["stats"]["nstream_commit"] >= 1

    pair.source.sql("begin; insert into shop.orders (note) values ('prepared'); prepare transaction 'one'")
    prepared = "select owner from pg_prepared_xacts where database = current_database()"
    assert pair.target.wait_for(prepared) == "walbeam"
    large = pair.source.connect()
    large.execute("insert into shop.lines select g, 1 from generate_series(5001, 9000) g")
    pair.source.sql("select pg_current_xact_id()")  # a commit has the log flushed
    run.wait_for(lambda: any(writer["xid"] for writer in pair.walbeam.status()["writers"]))
    run.kill()

    large.commit()
    pair.source.sql("commit prepared 'one'")
    run = pair.walbeam.start(*options)
    pair.wait_equal()
    pair.source.each("truncate shop.lines", "insert into shop.lines values (1, 1)")
    pair.wait_equal()
    pair.target.sql("delete from shop.orders where id > 1")
    pair.walbeam("resync", "shop.orders")
    pair.wait_equal()
    pair.wait_caught_up()
    assert pair.walbeam.status()["publisher_error"] is None
    pair.walbeam("verify")
    assert "ERROR" not in run.stop().stderr

    pair.walbeam("cutover")
    assert pair.target.value("select nextval('shop.orders_id_seq')") > 1001
    pair.walbeam("drop")
    assert pair.source.slots() == []
    assert pair.target.count("pg_replication_origin") == 0
