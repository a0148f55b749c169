"""Every kind of column, as a key and as a value, through single statements, arrays and COPY."""

import pytest

from tests.support.replication import TOASTED, skip_next_refusal, subscribe

TYPES = """
    create extension citext; create extension hstore; create extension btree_gist;
    create type mood as enum ({labels});
    create type point_of as (n int, label text, mood mood);
    create type text_range as range (subtype = text);
    create domain positive as int check (value > 0);
    create domain small_positive as positive check (value < 100000);
    create domain short as varchar(12);
    create domain feeling as mood;
    create domain ints as int[];
    create domain place as point_of;
    create domain nickname as citext;
    create collation caseless (provider = icu, locale = '@colStrength=secondary', deterministic = false);
""".format(labels=", ".join(f"'m{n}'" for n in range(700)))
AWKWARD = r"""E'\t\n\r\\.\\N"''{},() é%s' || n"""

# The type, then an expression that gives a different value for each n.
BINARY = {
    "int2": "n",
    "int8": "n * 10000000000",
    "numeric(8, 2)": "n / 7.0",
    "float8": "case n when 2 then 'NaN' when 3 then '-0' else n / 7.0::float8 end",
    "money": "n::numeric::money",
    "text": f"case n when 2 then '' when 3 then 'NULL' else {AWKWARD} end",
    "text collate caseless": "'Key' || n",
    "char(8)": "'c' || n",
    "varchar(8)": "n || ' '",
    "name": "'n' || n",
    "bit(12)": "n::bit(12)",
    "varbit": "n::bit(12) || '1'::bit",
    "bytea": r"'\x005c'::bytea || int4send(n)",
    "uuid": "md5(n::text)::uuid",
    "date": "case n when 2 then 'infinity' else date '0001-01-09' - n end",
    "timestamptz(3)": "timestamptz '2020-01-01' + n * interval '1.2345 s'",
    "inet": "'10.0.0.0'::inet + n",
    "jsonb": f"jsonb_build_object('k', {AWKWARD})",
    "int4range": "int4range(n, n + 5)",
    "mood": "('m' || n)::mood",
    "feeling": "('m' || n)::mood",
    "small_positive": "n",
    "short": "'s' || n",
}
TEXT_ONLY = {
    "interval": "n * interval '1 day -1 s'",
    "int[]": "case n when 2 then '{}' when 3 then '[4:5]={1,2}' else array[[n, null], [1, 2]] end",
    "varchar(40)[]": f"array[{AWKWARD}, null]",
    "mood[]": "array[('m' || n)::mood]",
    "positive[]": "array[n]",
    "ints": "array[n]",
    "point_of": f"case n when 2 then '(,,)' else (n, {AWKWARD}, 'm1')::point_of end",
    "place": "(n, null, 'm1')::point_of",
    "point_of[]": "array[(n, 'a b', null)::point_of]",
    "text_range": "text_range('a' || n, 'z')",
    "int4multirange": "int4multirange(int4range(n, n + 1), int4range(n + 3, null))",
    "citext": "'Key' || n",
    "nickname": "'Key' || n",
    "hstore": f"hstore('k', {AWKWARD})",
}
WITHOUT_EQUALITY = {"json": """('{"n":  ' || n || '}')::json""", "point": "point(n, 0.1)"}
IDENTITIES = {
    "keyed": "alter table {0} add primary key (k)",
    "whole": "alter table {0} replica identity full",
    "indexed": "alter table {0} replica identity full; create index on {0} (k)",
}


def tables_for(kinds):
    for number, (kind, value) in enumerate((kinds | WITHOUT_EQUALITY).items()):
        for identity in ["whole"] if kind in WITHOUT_EQUALITY else IDENTITIES:
            yield f"{identity}_{number}", kind, value, IDENTITIES[identity]


@pytest.mark.parametrize(("form", "kinds"), [("binary", BINARY), ("text", BINARY | TEXT_ONLY)], ids=["binary", "text"])
def test_each_type_as_key_and_value(pair, form, kinds):
    tables = list(tables_for(kinds))
    schema = (f"create table {name} (k {kind}, v {kind}, n int); {key.format(name)}" for name, kind, _, key in tables)
    subscribe(pair, TYPES + ";".join(schema), "--no-copy-data")
    # A batch that fails is replayed row by row, so only the server's log shows it.
    errors_before = pair.target.server.log().count("ERROR:")
    run = pair.walbeam.start("--disable-on-error", "--streaming", "off")
    steps = [
        "insert into {name} select {value}, {value}, n from generate_series(1, 9) n",
        "insert into {name} select {value}, {value}, n from generate_series(10, 420) n",
        "update {name} set v = null where n between 2 and 12",
        "update {name} set n = n + 600 where n between 8 and 16; update {name} set k = {value} where n > 600",
        "delete from {name} where n between 1 and 6",
    ]
    for step in steps:
        pair.source.each(*(step.format(name=name, value=value) for name, _, value, _ in tables))
        pair.wait_confirmed()
    for name, _, value, _ in tables:  # a TRUNCATE on either side keeps these from being folded with their neighbours
        pair.source.sql(
            f"""update {name} set v = k where n = 7; delete from {name} where n = 20;
                insert into {name} select {value}, null, n from (values (2)) v(n); truncate {tables[0][0]}"""
        )
    pair.wait_confirmed()
    pair.assert_equal()
    assert f"{form} format" in run.stop().stderr
    assert pair.target.server.log().count("ERROR:") == errors_before, pair.target.server.log()[-2000:]


# The publisher's type, the target's, a value that fits, how the target stores it, and one that does not fit.
NARROWER = {
    "binary": [
        ("text", "varchar(3)", "'ab'", "ab", "'abcd'"),
        ("char(6)", "char(3)", "'ab'", "ab ", "'abcd'"),
        ("varbit", "varbit(3)", "'10'", "10", "'1010'"),
        ("numeric", "numeric(3, 1)", "1.26", "1.3", "123"),
        ("text", "three", "'ab'", "ab", "'abcd'"),
    ],
    "text": [
        ("text", "char(3)", "'ab'", "ab ", "'abcd'"),
        ("varbit", "bit(3)", "'101'", "101", "'1010'"),
        ("text[]", "varchar(3)[]", "'{ab}'", "{ab}", "'{abcd}'"),
        ("int8", "int2", "7", "7", "70000"),
    ],
}


@pytest.mark.parametrize("form", NARROWER)
def test_a_narrower_column_rounds_and_pads_but_never_cuts(pair, form):
    cases = NARROWER[form]
    pair.both("create domain three as varchar(3)")
    for side, database in enumerate([pair.source, pair.target]):
        columns = ", ".join(f"c{number} {case[side]}" for number, case in enumerate(cases))
        database.sql(f"create table t (id int, {columns}); alter table t replica identity full")
    pair.publish()
    run = pair.walbeam.start("--no-copy-data")
    pair.wait_streaming()
    fitting = [case[2] for case in cases]

    def insert(values, count):
        return f"insert into t select n, {', '.join(values)} from generate_series(1, {count}) n"

    for step in (insert(fitting, 410), "update t set id = -id where id > 400", "delete from t where id = 1"):
        pair.source.sql(step)
        pair.wait_confirmed()
    stored = ", ".join(f"concat(c{number})" for number in range(len(cases)))
    expected = [(409, *(case[3] for case in cases))]
    assert pair.target.sql(f"select count(*), {stored} from t group by ({stored})") == expected

    for number, case in enumerate(cases):
        values = [*fitting[:number], case[4], *fitting[number + 1 :]]
        update = f"update t set c{number} = {case[4]} where id between {10 * number + 2} and {10 * number + 8}"
        pair.source.sql([insert(values, 6), update, insert(values, 410)][number % 3])
        assert "The target refuses" in skip_next_refusal(pair, run)
    assert pair.target.sql(f"select count(*), {stored} from t group by ({stored})") == expected
    assert f"{form} format" in run.stop().stderr


def test_a_key_that_the_target_cannot_read_is_refused_with_its_lsn(make_pair, make_database, target_server):
    pair = make_pair(target=make_database(target_server, "encoding 'LATIN1' template template0"))
    subscribe(
        pair,
        "create type mood as enum ('ok'); create table t (k text primary key); create table m (k mood primary key)",
    )
    run = pair.walbeam.start()
    pair.source.each("alter type mood add value 'new'", "insert into m values ('new')")
    assert "k=new" in skip_next_refusal(pair, run)
    pair.source.sql("insert into t values ('€')")
    assert "LATIN1" in skip_next_refusal(pair, run)
    pair.source.sql("insert into t values ('Motörhead')")
    run.wait_for(lambda: pair.target.column("select k from t") == ["Motörhead"])


def test_unchanged_toast_values_survive_in_keys_and_values(pair):
    subscribe(
        pair,
        """create table big_key (k text primary key, body text, n int);
           alter table big_key alter k set storage external, alter body set storage external;
           create table whole (n int, body text); alter table whole replica identity full""",
    )
    pair.source.sql(
        f"""insert into big_key select n || left({TOASTED}, 2200), {TOASTED} || n, n from generate_series(1, 12) n;
            insert into whole select n % 6, {TOASTED} from generate_series(1, 12) n"""
    )
    pair.walbeam.sync()
    pair.source.each(
        "update big_key set n = n + 100",
        "update big_key set body = 'short' where n < 103",
        "update big_key set k = 'moved' || n where n > 110",
        "update whole set n = n + 1",
        "truncate whole",
        f"insert into whole values (1, {TOASTED}), (1, {TOASTED})",
        "update whole set n = 2 where ctid = '(0,1)'",
        "delete from big_key where n = 105",
    )
    pair.walbeam.sync()
    pair.assert_equal()
