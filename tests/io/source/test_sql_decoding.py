"""Reading a backlog through SQL."""

import re

import pytest

from tests.pipelines.run.test_end_to_end import SCHEMA, small_transactions
from tests.support.command import patched
from walbeam.io.source import chunks, pace, sql_decoding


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


@pytest.mark.parametrize("cap", [5_000_000, 5000], ids=["whole", "cut short"])
def test_chunks_meet_exactly(backlog_pair, cap):
    pair, before = backlog_pair, sql_decodings(backlog_pair)
    pair.source.each("set synchronous_commit = off", small_transactions(20_000), "reset synchronous_commit")
    sizes = [(sql_decoding, name, 1 << 19) for name in ("LEAST_BACKLOG", "FIRST_CHUNK", "LEAST_CHUNK", "LARGEST_CHUNK")]
    pair.walbeam.sync(program=patched(*sizes, (chunks, "MOST_MESSAGES", cap)))
    pair.assert_equal()
    assert sql_decodings(pair) > before + 4


def test_sql_is_used_only_under_a_cap_on_temporary_files(backlog_pair):
    pair, role = backlog_pair, backlog_pair.name
    pair.source.sql(f"create role {role} login replication password 'secret-word' in role pg_read_all_data")
    pair.walbeam.env["WALBEAM_SOURCE"] = pair.source.dsn_with(user=role, password="secret-word")
    eager = patched((sql_decoding, "LEAST_BACKLOG", 1))

    def decodes_through_sql(first):
        before = sql_decodings(pair)
        pair.source.sql(small_transactions(100, first))
        pair.walbeam.sync(program=eager)
        pair.assert_equal()
        return sql_decodings(pair) > before

    assert not decodes_through_sql(0)
    pair.source.sql(
        re.search(r"^ +((GRANT|ALTER) .*temp_file_limit.*;)$", pair.walbeam("check", expect=None).stdout, re.M)[1]
    )
    assert decodes_through_sql(100)


def test_a_chunk_past_the_cap_is_left_to_the_walsender(backlog_pair):
    pair = backlog_pair
    pair.source.each(
        f"alter database {pair.source.name} set temp_file_limit = '1MB'",
        "alter table visits add page text",
        "insert into visits (page) select repeat('x', 1000000) from generate_series(1, 80)",
    )
    pair.target.sql("alter table visits add page text")
    assert "temp_file_limit" in pair.walbeam.sync(program=patched((sql_decoding, "LEAST_BACKLOG", 1))).stderr
    assert pair.target.count("visits") == 80


def test_a_stream_that_falls_behind_returns_to_sql(backlog_pair):
    pair = backlog_pair
    slow_sender = "import time, walbeam.io.source.pace as pace; pace.Pace.wait_s = lambda *_: time.sleep(0.5) or 0"
    eager = [(sql_decoding, "WORTH_A_RESTART", 1 << 18), (sql_decoding, "LEAST_BACKLOG", 1 << 17)]
    *python, script = patched(*eager, (pace, "BUSY_WINDOW_S", 10))
    running = pair.walbeam.start(program=(*python, f"{slow_sender}\n{script}"))
    pair.wait_streaming()
    before = sql_decodings(pair)
    pair.source.each("set synchronous_commit = off", small_transactions(30_000), "reset synchronous_commit")
    running.wait_for(lambda: sql_decodings(pair) > before)
    pair.wait_equal()
