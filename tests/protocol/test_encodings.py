"""Between equal encodings, bytes pass unchanged."""

import pyarrow.dataset
import pytest

import walbeam
from walbeam.protocol import encodings

SERVER_ENCODINGS = """SQL_ASCII EUC_JP EUC_CN EUC_KR EUC_TW EUC_JIS_2004 UTF8 KOI8R KOI8U WIN866 WIN874
    ISO_8859_5 ISO_8859_6 ISO_8859_7 ISO_8859_8""".split()  # noqa: SIM905
SERVER_ENCODINGS += [f"LATIN{number}" for number in range(1, 11)] + [f"WIN{number}" for number in range(1250, 1259)]


def test_each_server_encoding_can_be_read_and_written():
    assert {encodings.decode(encodings.encode("a", name), name) for name in SERVER_ENCODINGS} == {"a"}
    assert encodings.decode(b"\xad\xa1", "EUC_JP") == "①"
    assert encodings.decode(b"caf\xe9", "SQL_ASCII") == "caf\\xe9"


@pytest.fixture
def make_encoded_pair(make_pair, make_database, publisher, target_server):
    def make(source, target, table):
        sides = zip((publisher, target_server), (source, target), strict=True)
        pair = make_pair(*(make_database(server, f"template template0 encoding '{name}'") for server, name in sides))
        pair.both("set client_encoding = utf8")
        pair.create(f"create table {table} (k text primary key, v text, n int, {table} int)")
        return pair

    return make


def stored_bytes(database, table):
    as_bytes = "convert_to({}, getdatabaseencoding())"
    return database.sql(f"select {as_bytes.format('k')}, {as_bytes.format('v')}, n from {table} order by 1")


@pytest.mark.parametrize(
    ("source", "target", "table", "odd"),
    [
        ("EUC_JP", "EUC_JP", "表", r"\xad\xf0"),
        ("SQL_ASCII", "SQL_ASCII", "tablé", r"\xe9"),
        ("WIN1252", "WIN1252", "tablé", r"\x81"),
        ("SQL_ASCII", "LATIN1", "t", r"\xe9"),
    ],
)
def test_bytes_that_utf8_would_change_or_refuse_arrive(make_encoded_pair, source, target, table, odd):
    pair = make_encoded_pair(source, target, table)
    rows = f"insert into {table} select E'{odd}' || n, E'{odd}', n from generate_series({{}}, {{}}) n"
    pair.source.sql(rows.format(1, 5))
    pair.walbeam.sync()
    pair.target.sql(f"delete from {table} where n = 2")  # a conflict, whose record holds the key
    pair.source.each(
        rows.format(6, 6),
        rows.format(7, 2000),
        f"update {table} set v = v || k where n % 2 = 1",
        f"delete from {table} where n in (2, 4)",
    )
    pair.walbeam.sync()
    assert stored_bytes(pair.target, table) == stored_bytes(pair.source, table)
    assert pair.target.count("walbeam.conflicts") == 1
    pair.walbeam("cutover")


def test_a_step_and_the_change_log_read_text_while_the_bytes_stay(make_encoded_pair, tmp_path):
    def translate(changes):
        return changes.replace(v=["日本" if v == "Japan" else v for v in changes.rows["v"].to_pylist()])

    pair = make_encoded_pair("EUC_JP", "EUC_JP", "t")
    subscription = walbeam.Subscription(pair.source.dsn, pair.target.dsn, ("pub",), pair.name)
    options = walbeam.RunOptions(until="now", change_log=tmp_path / "log")
    for n in (1, 2):  # the copy, then the stream
        pair.source.sql(rf"insert into t values ('a{n}', E'\xad\xf0', 0), (E'\xad\xa1{n}', 'Japan', 0)")
        walbeam.Subscriber(subscription, options, step=translate).run()
    pair.source.sql("update t set v = '日本' where v = 'Japan'")
    assert stored_bytes(pair.target, "t") == stored_bytes(pair.source, "t")
    logged = pyarrow.dataset.dataset(tmp_path / "log" / "public" / "t").to_table(["k", "v"]).to_pylist()
    assert {row["k"] for row in logged if row["v"] == "日本"} == {"①1", "①2"}
