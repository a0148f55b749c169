"""Tables that join, leave and change while subscribed, and the commands that mend or end a subscription."""

from tests.support.migration import GATE, counter_table, load, shut, states, wait_ready


def test_a_table_that_leaves_keeps_its_rows_and_needs_a_resync_to_come_back(each_pair):
    pair = each_pair
    pair.create(counter_table("stays") + counter_table("goes"), "for table stays, goes")
    run = pair.walbeam.start()
    wait_ready(pair, run, "stays", "goes")

    pair.source.each(
        "insert into goes values (1, 0)",
        "alter publication pub drop table goes",
        "insert into goes values (2, 0); insert into stays values (2, 0)",
    )
    run.wait_for_log("public.goes is no longer published")
    pair.wait_equal("stays")
    assert pair.target.column("select id from goes") == [1]
    assert "no longer published" in pair.walbeam("resync", "goes", expect=2).stderr

    pair.source.each("alter publication pub add table goes", "update goes set n = 1")
    assert "walbeam resync public.goes" in run.wait(expect=2).stderr
    assert pair.target.sql("select * from goes") == [(1, 0)]
    pair.walbeam("resync", "goes")
    pair.walbeam.sync()
    pair.assert_equal()


def test_gaps_that_open_while_walbeam_is_down_are_found(pair):
    pair.both("create schema whole; create table root (id int primary key, n int) partition by list (id)")
    pair.both("create table leaf partition of root default")
    names = ["again", "filtered", "recreated", "whole.moved"]
    pair.create(
        "".join(map(counter_table, names)), "for tables in schema whole, table again, filtered, recreated, root"
    )
    pair.source.sql(";".join(f"insert into {name} values (1, 0)" for name in names))
    pair.walbeam.sync()
    pair.source.each(
        "insert into recreated values (7, 0)",
        "alter publication pub set tables in schema whole, table root, filtered where (id > 1)",
        "alter table whole.moved set schema public; alter table root detach partition leaf",
        *(f"insert into {name} values (2, 0)" for name in ("again", "filtered", "moved", "leaf")),
        "alter table moved set schema whole; alter table root attach partition leaf default",
        f"drop table recreated; {counter_table('recreated', 3)} alter publication pub add table again, recreated",
    )

    assert "walbeam resync --all" in pair.walbeam.sync(expect=2).stderr
    pair.walbeam("resync", "again", "filtered", "recreated")
    assert "walbeam resync public.leaf whole.moved" in pair.walbeam.sync(expect=2).stderr
    pair.walbeam("resync", "leaf", "moved")
    pair.walbeam.sync()

    pair.assert_equal("again", "recreated", "root", "whole.moved")
    assert pair.target.column("select id from filtered") == [2]


def test_a_renamed_table_is_followed_whichever_side_is_renamed_first(pair):
    pair.create("create schema moved;" + counter_table("old"))
    run = pair.walbeam.start()
    wait_ready(pair, run, "old")

    pair.source.each("alter table old rename to new", "insert into new values (1, 0)")
    run.wait_for(lambda: pair.target.count("old"))
    pair.target.sql("alter table old rename to new")
    pair.source.sql("insert into new values (2, 0)")
    pair.wait_equal()
    wait_ready(pair, run, "new")

    pair.target.sql("alter table new set schema moved")
    pair.source.each("alter table new set schema moved", "insert into moved.new values (3, 0)")
    pair.wait_equal()
    run.wait_for(lambda: pair.walbeam.status()["tables"] == {"moved.new": "ready"})


def test_a_change_between_leaves_and_root_needs_a_resync_and_repeats_no_row(pair):
    pair.create("""
        create table root (id int) partition by list (id);
        create table one partition of root for values in (1);  create table two partition of root default""")
    pair.source.sql("insert into root values (1), (2)")
    pair.walbeam.sync()

    for by_root, names in ((True, ["public.one", "public.two"]), (False, ["public.root"])):
        pair.source.sql(f"alter publication pub set (publish_via_partition_root = {by_root})")
        pair.source.sql("insert into root values (1), (3)")
        assert f"walbeam resync {' '.join(names)}" in pair.walbeam.sync(expect=2).stderr
        pair.walbeam("resync", *names)
        pair.walbeam.sync()
        pair.assert_equal()


def test_the_publications_can_be_changed_under_load(each_pair):
    pair = each_pair
    pair.create("".join(map(counter_table, ["both_", "only_old", "only_new"])), "for table both_, only_old")
    run = pair.walbeam.start()
    wait_ready(pair, run, "both_", "only_old")

    with load(pair.source, "both_", "only_old", "only_new"):
        pair.publish("for table both_, only_new", name="fresh")
        assert "no publication named" in pair.walbeam("set", "publication=absent", expect=2).stderr
        pair.walbeam("set", "publication=FRESH")
        wait_ready(pair, run, "only_new")

    pair.wait_equal("both_", "only_new")
    assert states(pair) == {"both_": "ready", "only_new": "ready"}
    assert 0 < pair.target.value("select max(id) from only_old") < pair.source.value("select max(id) from only_old")


def test_resync_mends_one_table_while_the_others_flow(pair):
    pair.create(f"""{counter_table("busy")} create schema "Big Shop"; {counter_table('"Big Shop"."Parent"')}
        create table child (parent int references "Big Shop"."Parent" on delete cascade);
        alter table child replica identity full""")
    parent = '"Big Shop"."Parent"'
    pair.source.sql(f"insert into {parent} values (-1, 0), (1, 0); insert into child values (-1)")
    run = pair.walbeam.start()
    wait_ready(pair, run, "busy", "Parent", "child")
    pair.target.sql(
        f"insert into {parent} values (-2, 0); {GATE}; alter table {parent} add check (id <> -1 or gate(9))"
    )

    with load(pair.source, "busy", parent):
        with shut(pair.target, 9) as waiting:
            pair.walbeam("resync", parent)
            run.wait_for(waiting)
            pair.wait_confirmed()
        wait_ready(pair, run, "Parent")
    pair.wait_equal()
    run.stop()

    for spelling in (" big shop.parent ", "PARENT", "Big Shop.Parent"):
        assert "Big Shop.Parent" in pair.walbeam("resync", spelling).output
    assert "no table" in pair.walbeam("resync", "absent", expect=2).stderr
    pair.target.sql(f"update {parent} set n = -5")
    pair.source.sql(f"update {parent} set n = n + 1")
    pair.walbeam.sync()
    pair.assert_equal()
    assert pair.source.slots() == [pair.name]


def test_drop_in_the_middle_of_a_sync_leaves_only_the_data(pair):
    pair.create(counter_table("done") + counter_table("stuck"))
    pair.source.sql("insert into done values (1, 0); insert into stuck values (1, 0)")
    pair.target.sql(f"{GATE}; alter table stuck add check (gate(9))")
    spill = pair.walbeam.directory / "spill"
    spill.mkdir()

    with shut(pair.target, 9):
        run = pair.walbeam.start("--spill-dir", spill)
        run.wait_for(lambda: len(pair.source.slots()) == 2)
        assert "Another walbeam" in pair.walbeam("drop", expect=2).stderr
        run.kill()
        assert "public.stuck" in pair.walbeam("drop").stderr
        pair.walbeam("drop")

    assert not pair.source.slots() and not list(spill.iterdir())
    assert not pair.target.value("select to_regnamespace('walbeam')") and not pair.target.count("pg_replication_origin")
    assert (pair.target.count("done"), pair.target.count("stuck")) == (1, 0)


def test_a_table_that_takes_anothers_name_stays_apart_until_the_target_follows(pair):
    pair.create(counter_table("t") + counter_table("t_new"))
    pair.walbeam.sync()
    swap = "alter table t rename to t_old; alter table t_new rename to t"

    pair.source.each(swap, "insert into t values (1, 0); insert into t_old values (2, 0)")
    run = pair.walbeam.start()
    pair.wait_confirmed()
    assert (pair.target.column("select id from t_new"), pair.target.column("select id from t")) == ([1], [2])

    pair.target.sql(swap)
    wait_ready(pair, run, "t_old")
    pair.source.sql("insert into t values (3, 0); insert into t_old values (4, 0)")
    pair.wait_equal(timeout=20)


def test_a_renaming_that_the_targets_names_cannot_settle_needs_a_resync(pair):
    pair.create("create table a (id int); create table b (id int); create table log (id int)")
    pair.source.sql("insert into a values (1); insert into b values (2); insert into log values (3)")
    pair.walbeam.sync()

    pair.source.sql("alter table a rename to c; alter table b rename to a; alter table c rename to b")
    pair.both("alter table log rename to old_log; create table log (id int)")
    assert "walbeam resync public.a public.b public.log" in pair.walbeam.sync(expect=2).stderr
    pair.walbeam("resync", "a", "b", "log")
    pair.walbeam.sync()

    pair.assert_equal()


def test_fewer_publications_lose_no_change_of_a_table_that_has_moved_between_them(pair):
    pair.create(counter_table("t"), "for table t")
    pair.publish("", name="kept")
    pair.walbeam.env["WALBEAM_PUBLICATION"] = "pub,kept"
    pair.walbeam.sync()
    pair.source.each("insert into t values (1, 0)", "alter publication kept add table t")

    pair.walbeam.env["WALBEAM_PUBLICATION"] = "kept"
    pair.walbeam("set", "publication=kept")
    pair.walbeam.sync()

    pair.assert_equal()


def test_a_table_that_joins_the_next_publication_late_loses_no_change(pair):
    pair.create(counter_table("t"), "for table t")
    pair.publish("", name="fresh")
    pair.walbeam.sync()
    pair.walbeam("set", "publication=fresh")
    pair.target.sql("update walbeam.subscriptions set next_publications_at = '0/1'")  # the stream has passed it
    pair.source.each("insert into t values (1, 0)", "alter publication fresh add table t")

    pair.walbeam.sync(env={"WALBEAM_PUBLICATION": "fresh"})

    pair.assert_equal()


def test_drop_on_a_clone_of_the_target_leaves_the_originals_slot(pair, make_database, target_server):
    pair.create(counter_table("t"))
    pair.walbeam.sync()
    pair.target.disconnect()
    clone = {"WALBEAM_TARGET": make_database(target_server, f"template {pair.target.name}").dsn}
    pair.walbeam.start()
    pair.source.sql("insert into t values (1, 0)")
    pair.wait_confirmed()

    assert "another target" in pair.walbeam("drop", expect=2, env=clone).stderr
    pair.walbeam("drop", "--force", env=clone)

    assert pair.source.slots() == [pair.name]
    pair.source.sql("insert into t values (2, 0)")
    pair.wait_equal()


def test_drop_keeps_changes_that_the_change_log_lacks(pair, tmp_path):
    pair.create(counter_table("t"))
    run = pair.walbeam.start("--change-log", tmp_path / "log")
    wait_ready(pair, run, "t")
    pair.source.sql("insert into t values (1, 0)")
    pair.wait_equal()
    run.kill()

    assert "change log lacks" in pair.walbeam("drop", expect=2).stderr
    assert pair.name in pair.source.slots()
    pair.walbeam.sync()
    pair.walbeam("drop")


def test_a_copy_from_beyond_the_publishers_history_needs_a_resync(pair):
    pair.create(counter_table("t"))
    pair.walbeam.sync()
    # As after a failover to a standby that had all of the stream, but not all that the copy saw.
    pair.target.sql("insert into t values (1, 0); update walbeam.tables set state = 'copied', start_lsn = 'FF/0'")

    assert "walbeam resync public.t" in pair.walbeam.sync(expect=2).stderr
    pair.walbeam("resync", "t")
    pair.walbeam.sync()

    pair.assert_equal()


def test_a_partition_that_leaves_its_published_root_is_not_copied_onto_its_rows(pair):
    pair.both("create table root (id int) partition by list (id); create table one partition of root for values in (1)")
    pair.publish("for all tables with (publish_via_partition_root)")
    pair.source.sql("insert into root values (1)")
    pair.walbeam.sync()

    pair.both("alter table root detach partition one")
    assert "walbeam resync public.one" in pair.walbeam.sync(expect=2).stderr
    pair.walbeam("resync", "one")
    pair.walbeam.sync()

    pair.assert_equal()
