"""With `publish_via_partition_root`, a change's old values follow the identity of its leaf, not the root's."""

from tests.support.replication import counters

KEY = "alter table {0} add primary key (id)"
CODE = "create unique index {0}_code on {0} (code); alter table {0} replica identity using index {0}_code"
FULL = "alter table {0} replica identity full"
# The identities of the root and of its two leaves.
TREES = [(FULL, KEY, KEY), (FULL, KEY, FULL), ("", KEY, CODE), (KEY, FULL, FULL), (KEY, CODE, ""), ("", FULL, FULL)]
COLUMNS = "(id int not null, code int not null, v text)"


def tree(name, identities, column="id"):
    tables = (name, f"{name}_low", f"{name}_high")
    return f"""create table {name} {COLUMNS} partition by range ({column});
        create table {name}_low partition of {name} for values from (0) to (50);
        create table {name}_high partition of {name} default;
        {";".join(identity.format(table) for identity, table in zip(identities, tables, strict=True))}"""


def test_each_mix_of_identities_into_the_same_tree_and_into_a_plain_table(each_pair):
    pair = each_pair
    tables = []
    for number, identities in enumerate(TREES):
        pair.both(tree(f"same{number}", identities))
        pair.source.sql(tree(f"plain{number}", identities))
        pair.target.sql(f"create table plain{number} {COLUMNS}; {KEY.format(f'plain{number}') * (number in (0, 1, 3))}")
        tables += [f"same{number}", f"plain{number}"]
    pair.publish("for all tables with (publish_via_partition_root)")
    pair.walbeam.sync("--no-copy-data")
    for step in (
        "insert into {} select n, n + 1000, nullif(n % 3, 0) from generate_series(30, 69) n",
        "update {} set v = 'x' where id % 2 = 0",
        "update {} set id = id - 30 where id in (31, 32)",
        "update {} set code = code + 1000 where id % 5 = 0",
        "update {} set id = 99 where id = 33",
        "delete from {} where id % 3 = 0",
    ):
        pair.source.each(*(step.format(table) for table in tables))
    pair.walbeam.sync()
    pair.assert_equal()
    assert "delete_missing" not in counters(pair.target)


def test_a_null_under_full_is_no_key(pair):
    pair.source.sql("""create table t (k int, u int, v text) partition by list (k);
        create table keyed partition of t (primary key (u)) for values in (1);
        create table whole partition of t for values in (2); alter table whole replica identity full""")
    pair.target.sql("create table t (k int, u int unique, v text)")
    pair.publish("for table t with (publish_via_partition_root)")
    pair.walbeam.sync()
    pair.source.each("insert into t values (1, 1, 'a'), (2, null, 'x'), (2, null, 'y')", "delete from t where v = 'x'")
    pair.walbeam.sync()
    pair.assert_equal()


def test_a_key_that_two_leaves_share_is_told_apart_or_refused(pair):
    pair.create(tree("t", (FULL, KEY, KEY), "code"), "for all tables with (publish_via_partition_root)")
    pair.source.sql("insert into t values (1, 1, 'low'), (1, 60, 'high')")
    pair.walbeam.sync()
    pair.source.each("update t set v = 'changed' where code = 60", "delete from t where code = 60")
    assert "could mean several rows" in pair.walbeam.sync(expect=3).stderr
    assert pair.target.column("select v from t order by code") == ["low", "changed"]
