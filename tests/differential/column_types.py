"""The types that a drawn column can have, each with values that are awkward to carry or to compare."""

from dataclasses import dataclass

# What both sides define before any case.
DEFINITIONS = """\
create extension citext; create extension hstore;
create type mood as enum ('sad', 'NULL', '', 'so, "so"');
create type pair as (a int, b text);
create domain positive as int check (value > 0);
create domain price as numeric(8, 2);
create domain short as varchar(12);
create domain shorter as short check (value <> 'x');
create domain numbers as int[];"""
NOCASE = "create collation nocase (provider = icu, locale = 'und-u-ks-level2', deterministic = false);"
# A subscriber reads values with the type's input function, so this cast must have no effect.
USER_CAST = """\
create function quoted(text) returns jsonb immutable strict language sql as 'select to_jsonb($1)';
create cast (text as jsonb) with function quoted as assignment;"""


@dataclass(frozen=True)
class ColumnType:
    sql: str
    values: tuple[str, ...]  # as the input function reads them
    key: str = ""  # makes a distinct value of each integer {} below 32768
    stored_as: tuple[str, ...] = ()  # other types for the target's column
    respelled: str = ""  # makes of {} a value that is equal to it, but is written otherwise
    binary: bool = True  # a subscription that has only such columns can use the binary format
    has_equality: bool = True
    textual: bool = False  # takes a collation, and any characters
    since: int = 14


def _type(sql, values, key="", stored_as="", **facts):
    return ColumnType(sql, tuple(values.split("|")), key, tuple(filter(None, stored_as.split("|"))), **facts)


def _text_only(*arguments, **facts):
    return _type(*arguments, binary=False, **facts)


_WORDS = '|a|A|a | a|NULL|\\N|\\|\\.|it\'s|"q"|{a,b}|(,)|t\tb|l\nf\r|%s $1'
_FLOATS = "0|-0|NaN|Infinity|-Infinity|0.1|1e-40|3.4e38|16777217"
_MOMENTS = "infinity|-infinity|2000-01-01|1999-12-31 23:59:59.999999|0001-01-01|0044-03-15 12:00 BC|20000-01-01"
_JSON = 'null|"null"|{}|[]|{"a": 1}|{"a":1.0}|{"b":1, "a":2, "a":3}|"\\\\ \\" \\n"|1e2|[1, [null]]'
_HOURS = "'2000-01-01'::timestamp + {} * interval '1 hour'"

INTEGER = _type("int", "0|1|-1|2147483647|-2147483648", "{}", "bigint|numeric|text|float8")
TEXT = _type("text", _WORDS, "'k' || {}", "varchar|varchar(40)|citext", textual=True)
# Stored out of line, and yet short enough for an index.
LONG_KEY = _type("text", "a|b", "repeat(md5({}::text), 66)")
TYPES = (
    INTEGER,
    TEXT,
    _type("smallint", "0|32767|-32768", "{}", "int|bigint"),
    _type("bigint", "0|5|9223372036854775807|-9223372036854775808", "{} * 4294967297", "numeric|text"),
    _type("numeric", "0|1.0|1.00|1|NaN|Infinity|-Infinity|1e-30|1e40", "{} * 0.5", "text", respelled="{} * 1.0"),
    _type("numeric(9, 3)", "0|1.005|1.004|-0.001|NaN|99999.999", "{}", "numeric|numeric(9, 1)|price|float8"),
    _type("real", _FLOATS, "{} / 8.0", "float8"),
    _type("float8", _FLOATS + "|5e-324|1.7976931348623157e308|0.30000000000000004", "{} / 3.0", "text"),
    _type("boolean", "t|f", "", "text"),
    _type("varchar(12)", _WORDS, "'K' || {}", "text|char(14)|shorter", textual=True),
    _type("char(10)", "|a|A| a|a b", "to_hex({})", "text|varchar(5)|char(12)|varchar"),
    _type("name", _WORDS, "'n' || {}", "text"),
    _type("bytea", "|\\x00|\\x5c|\\x5c4e|\\xff00fe|\\x0a0d09", "int4send({})", "text"),
    _type("uuid", "00000000-0000-0000-0000-000000000000|" + "f" * 32, "md5({}::text)", "text"),
    _type("date", "infinity|-infinity|0001-01-01|4713-01-01 BC|10000-01-01", "'2000-01-01'::date + {}", "timestamp"),
    _type("timestamp", _MOMENTS, _HOURS, "timestamptz|timestamp(0)|text"),
    _type("timestamptz", _MOMENTS + "|1880-01-01 00:00+05:53:28", _HOURS, "timestamptz(2)"),
    _type("time", "00:00|24:00|23:59:59.999999", "'00:00'::time + {} * interval '1 s'", "time(0)|interval"),
    _type("timetz", "00:00+15:59|24:00-15:59|12:00+00|13:00+01"),
    _type(
        "interval",
        "0|1 day|24 hours|1 mon|30 days|-1 year +2 days -00:00:00.000001|178000000 years",
        "{} * interval '1 hour'",
        "interval(0)",
        respelled="{} + interval '1 day -24 hours'",
    ),
    _type("interval", "infinity|-infinity|0", since=17),
    _type("money", "0|-0.01|92233720368547758.07", "{}"),
    _type("json", _JSON + "| [ ] ", "", "jsonb|text", has_equality=False),
    _type("jsonb", _JSON, "jsonb_build_object('k', {})", "text"),
    _type("inet", "::|1.2.3.4|1.2.3.4/8|::ffff:1.2.3.4", "'10.0.0.0'::inet + {}", "text"),
    _type("macaddr", "00:00:00:00:00:00|ff:ff:ff:ff:ff:ff", "", "macaddr8"),
    _type("bit(3)", "000|101", "", "varbit"),
    _type("varbit", "|0|00|101010101", "{}::bit(16)"),
    _type("point", "(0,0)|(-0,NaN)|(0.1,1e300)", has_equality=False),
    _type("box", "(0,0),(1,4)|(0,0),(2,2)", has_equality=False),  # its = compares areas
    _type("tsvector", "|a:1A b|'it''s'"),
    _type("int4range", "empty|(,)|[1,2)|[1,1]", "int4range({0}, {0} + 1)", "int8range"),
    _type("numrange", "empty|[1.0,2]|[1.00,2]|(,Infinity)"),
    _type("tstzrange", "empty|[-infinity,infinity]|[2000-01-01,)"),
    _type("oid", "0|4294967295", "{}", "bigint"),
    _type("mood", 'sad|NULL||so, "so"', "", "text"),
    _type("positive", "1|2147483647", "{} + 1", "int|bigint"),
    _type("price", "0|1.5|NaN", "{}", "numeric"),
    _type("shorter", _WORDS, "'d' || {}", "text", textual=True),
    _text_only("citext", _WORDS, "'c' || {}", "text", respelled="upper({})"),
    _text_only('"char"', "a|\\|Z| "),
    _text_only("hstore", '|a=>NULL|a=>"NULL"|b=>1, aa=>2|"\\""=>"\\\\"', "hstore('k', {}::text)"),
    _text_only("pair", '(,)|(1,"")|(1,)|(,"a,""b")', "row({}, null)", "text"),
    _text_only("pair[]", '{}|{NULL}|{"(,)"}|{"(1,a)","(2,)"}'),
    _text_only("int[]", "{}|{NULL}|{1,2}|[0:1]={1,2}|{{1,2},{3,4}}", "array[{}, null]", "bigint[]|numbers|text"),
    _text_only("numbers", "{}|{1}|[-1:-1]={1}", "array[{}]", "int[]"),
    _text_only("text[]", '{}|{""}|{NULL}|{"NULL"}|{"a,b","\\\\","\\""}', "array['k' || {}]", "varchar[]"),
    _text_only("numeric(5, 2)[]", "{1}|{1.005,NaN}", "", "numeric[]|numeric(5, 1)[]"),
    _text_only("mood[]", '{}|{sad,"NULL",NULL}', "", "text[]"),
    _text_only("positive[]", "{1,NULL}|{}", "", "int[]"),
    _text_only("box[]", "{(1,1),(0,0);(2,2),(0,0)}|{}", has_equality=False),
    _text_only("json[]", '{"{}","null",NULL}|{}', "", "jsonb[]", has_equality=False),
    _text_only("int4multirange", "{}|{[1,2),[5,)}", "int4multirange(int4range({0}, {0} + 1))"),
    _text_only("tsquery", "a & !b|a <-> b:*"),
    _text_only("regclass", "pg_class|pg_type"),
)

# For each pair of encodings, the publisher's and the target's: characters as the publisher stores them.
CHARACTERS = {
    ("UTF8", "UTF8"): ("é".encode(), "e\u0301".encode(), "ß😀".encode(), "\ufeff\uffff".encode()),
    ("LATIN1", "LATIN1"): (b"\xe9", b"\x80\xff"),
    ("LATIN1", "UTF8"): (b"\xe9", b"\x80\xff"),
    ("UTF8", "LATIN1"): ("é".encode(), "ÿß".encode()),
    ("WIN1252", "UTF8"): (b"\x80", b"\xe9"),
    ("EUC_JP", "UTF8"): (b"\xa4\xa2", b"\xad\xf0", b"\x8f\xb0\xa1"),
    ("EUC_JP", "EUC_JP"): (b"\xa4\xa2", b"\xad\xf0", b"\xa2\xe2", b"\xf5\xa1"),
    ("WIN1252", "WIN1252"): (b"\x80", b"\x81"),
    ("SQL_ASCII", "SQL_ASCII"): (b"\xe9", b"\xc3\xa9", b"\xff\xfe"),
}
# These hold characters that do not survive the way through UTF-8 and back.
NOT_UNICODE = {("EUC_JP", "EUC_JP"), ("WIN1252", "WIN1252"), ("SQL_ASCII", "SQL_ASCII")}
