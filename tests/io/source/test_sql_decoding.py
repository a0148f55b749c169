"""Reading a backlog through SQL."""

import sys

import pytest

from tests.pipelines.run.test_end_to_end import SCHEMA, small_transactions
from walbeam.errors import RestartNeeded
from walbeam.io.source.preview import Preview


def patched(*assignments):
    imports = "import walbeam.cli, walbeam.io.source.sql_decoding as bulk, walbeam.io.backlog as backlog"
    return sys.executable, "-c", "; ".join([imports, *assignments, "walbeam.cli.main()"])


def sql_decodings(pair):
    return pair.source.server.log_file.read_text().count("pg_logical_slot_get_binary_changes")


def second_decodings(pair):
    """A second connection has to move its slot to its chunk first."""
    return pair.source.server.log_file.read_text().count("get_binary_changes(a.slot_name")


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
def test_chunks_from_two_connections_meet_exactly(backlog_pair, cap):
    pair = backlog_pair
    pair.source.each("set synchronous_commit = off", small_transactions(20_000), "reset synchronous_commit")
    tiny_chunks = patched(
        "bulk.LEAST_BACKLOG = bulk._FIRST_CHUNK = bulk._LEAST_CHUNK = bulk._LARGEST_CHUNK = 1 << 19",
        f"import walbeam.io.source.chunks as chunks, walbeam.io.stream; chunks._MOST_MESSAGES = {cap}",
        "backlog.Backlog.empty = True",
        "collect = bulk.SqlDecoder._collect_second",  # so short a backlog could end before the second has connected
        "bulk.SqlDecoder._collect_second = lambda decoder, wait: collect(decoder, True)",
    )
    before = second_decodings(pair)
    pair.walbeam.sync(program=tiny_chunks)
    pair.assert_equal()
    assert second_decodings(pair) > before


def test_a_large_transaction_is_applied_once_despite_its_preview(backlog_pair):
    pair, before = backlog_pair, second_decodings(backlog_pair)
    pair.source.sql("""begin; insert into visits select generate_series(1, 150000); savepoint s;
        insert into visits select generate_series(1, 150000); rollback to s;
        insert into visits select generate_series(1, 200000); commit""")
    assert "Restarting" not in pair.walbeam.sync().stderr
    pair.assert_equal()
    assert second_decodings(pair) > before


@pytest.mark.parametrize("whole", [b"abXdef", b"ab"])
def test_a_chunk_that_does_not_repeat_its_preview_is_refused(whole):
    preview, wire = Preview(), bytearray(b"<abc")
    preview.note(wire, 1)
    wire += whole
    with pytest.raises(RestartNeeded):
        preview.drop_repetition(wire, 4, is_complete=True)
    assert wire == b"<abc"


def test_a_stream_that_falls_behind_returns_to_sql(backlog_pair):
    pair, before = backlog_pair, sql_decodings(backlog_pair)
    slow_sender = "import time, walbeam.io.source.pace as pace; pace.Pace.wait_s = lambda *_: time.sleep(0.2) or 0"
    eager = "bulk._WORTH_A_RESTART = bulk.LEAST_BACKLOG = 1 << 20"
    running = pair.walbeam.start(program=patched(eager, slow_sender, "pace._BUSY_WINDOW_S = 10"))
    pair.wait_streaming()
    pair.source.each("set synchronous_commit = off", small_transactions(60_000), "reset synchronous_commit")
    running.wait_for(lambda: sql_decodings(pair) > before)
    pair.wait_equal()
