from datetime import UTC, date, datetime, timedelta

import pyarrow as pa
import pytest

from walbeam.io.arrow import values

FIRST, LAST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
INSTANTS = [
    *("0001-01-01 00:00+05:53:28", "0001-01-01 00:00+05", "0001-01-01 00:00Z", "0001-01-01 03:00Z"),
    *("0001-12-31 23:59:59.999999Z BC", "0005-02-29 12:00Z BC", "4713-01-01 00:00Z BC", "1600-02-29 12:00:00.5Z"),
    *("1880-01-01 00:00Z", "2024-06-01 12:00Z", "9999-12-31 20:00Z", "9999-12-31 23:59:59.999999Z"),
    *("10000-01-01 00:00Z", "99999-01-01 00:00Z", "294276-01-01 00:00Z", "infinity", "-infinity"),
]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/New_York", "Etc/GMT-14", "Etc/GMT+12"])
def test_an_instant_is_the_same_whatever_the_publishers_time_zone(database, zone):
    database.sql(f"set timezone = '{zone}'")
    query = """
        select z::text, z not between %(first)s and %(last)s,
            (extract(epoch from least(greatest(z, %(first)s), %(last)s)) * 1000000)::int8
        from unnest(%(instants)s::timestamptz[]) z"""
    rows = database.sql(query, {"first": FIRST, "last": LAST, "instants": INSTANTS})
    for batch in (rows, *([row] for row in rows)):  # one odd value sends its whole column another way
        texts = pa.array([None, *(text for text, _, _ in batch)])[1:]
        parsed = values.parse(texts, values.INSTANT)
        assert parsed.is_null().to_pylist() == [outside for _, outside, _ in batch], texts
        assert values.clamp(parsed, texts).to_pylist() == [EPOCH + timedelta(microseconds=us) for _, _, us in batch]


@pytest.mark.parametrize(
    ("kind", "readable", "expected"),
    [
        (pa.int16(), "-5", -5),
        (pa.float64(), "-Infinity", float("-inf")),
        (pa.date32(), "0001-01-01", date.min),
        (pa.timestamp("us"), "9999-12-31 23:59:59.999999", datetime.max),
        (values.INSTANT, "1970-01-01 00:00:00.000000Z", EPOCH),
        (pa.binary(), "\\x00ff", b"\x00\xff"),
    ],
)
def test_text_that_a_type_cannot_hold_becomes_null_and_spares_its_neighbours(kind, readable, expected):
    texts = pa.array(["masked", readable, None, "99999-01-01", "2024-13-01 00:00:00+00", "\\x0"])
    assert values.parse(texts, kind).to_pylist() == [None, expected, None, None, None, None]


def test_postgresql_reads_back_early_dates_and_old_zones(database):
    days, seconds = [-719163, -719529, -800000, None, 3000000], [-62135596801, -3000000000, 0]
    dates = values.to_text(pa.array(days, pa.date32())).to_pylist()
    assert database.column("select d - '1970-01-01' from unnest(%s::date[]) d", [dates]) == days
    instants = values.to_text(pa.array(seconds, pa.timestamp("s", "Asia/Kolkata"))).to_pylist()
    assert database.column("select extract(epoch from z) from unnest(%s::timestamptz[]) z", [instants]) == seconds


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64()])
def test_floats_are_the_same_if_postgresql_prints_them_alike(kind):
    before, after = pa.array([float("nan"), -0.0, 1.5, None], kind), pa.array([-float("nan"), 0.0, 1.5, None], kind)
    assert values.are_same(before, after).to_pylist() == [True, False, True, False]
