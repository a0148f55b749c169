"""Tables that two subscriptions feed."""

from tests.pipelines.commands.test_verify import findings


def test_no_subscription_counts_or_deletes_the_rows_of_another(pair, make_pair):
    other = make_pair(target=pair.target)
    tables = "create table t (id int primary key, v int); create table twins (v int); create table own (id int)"
    pair.create(f"{tables}; create table root (id int primary key)")
    pair.target.sql("""drop table root; create table root (id int primary key) partition by list (id);
        create table leaf partition of root default""")
    other.source.sql(f"{tables}; create table leaf (id int primary key)")
    other.publish("for table t, twins, leaf")
    pair.source.sql("insert into t select n, n from generate_series(1, 9) n; insert into twins values (1), (1)")
    other.source.sql("insert into t values (10, 0); insert into twins values (2); insert into leaf values (1)")
    pair.walbeam.sync()
    pair.walbeam("resync", "t")  # which is no longer safe when its time comes
    other.walbeam.sync()
    assert "resync is cancelled" in pair.walbeam.sync().stderr

    assert f"public.root is also fed by {other.name}" in pair.walbeam("verify").stdout
    assert f"also fed by the subscription {other.name}" in pair.walbeam("resync", "root", expect=2).stderr
    assert pair.name in other.walbeam("resync", "--all", expect=2).stderr
    pair.walbeam("resync", "own")

    pair.target.sql("""update t set v = 0 where id = 2; delete from t where id = 3;
        delete from twins where ctid = (select min(ctid) from twins where v = 1)""")
    found = findings(pair.walbeam("verify", "t", "twins", expect=4).stdout)
    assert {table: lines[1:] for table, lines in found.items()} == {
        "public.t": ["changed (id)=(2)", "missing (id)=(3)"],
        "public.twins": ["missing (1)"],
    }

    pair.source.each("insert into t values (11, 0)", "truncate t")
    assert f"TRUNCATE: public.t is also fed by the subscription {other.name}" in pair.walbeam.sync(expect=3).stderr
    assert pair.target.column("select id from t where id >= 10 order by 1") == [10, 11]
