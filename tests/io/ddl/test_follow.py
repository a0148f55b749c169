from pathlib import Path

from tests.support.following import FOLLOW, assert_same_definitions, statements_in
from tests.support.slow import slow
from walbeam.demo.servers import find_programs

HISTORY = statements_in(Path(__file__).with_name("history.sql").read_text())


def subscribed(pair, schema="", publish="for all tables", *options):
    pair.walbeam.env["WALBEAM_PG_BIN"] = str(find_programs().directory)
    pair.both("create role app; create role reader")
    pair.source.sql(f"create table t (id int primary key, v int); insert into t values (1, 1), (2, 2); {schema}")
    pair.publish(publish)
    pair.walbeam.sync(*FOLLOW, *options)
    return pair


def test_a_backlog_of_all_kinds_of_changes(each_pair):
    pair = subscribed(each_pair)
    pair.source.each(*HISTORY)
    pair.walbeam.sync()
    assert_same_definitions(pair)
    pair.assert_equal()
    pair.walbeam("cutover")


@slow
def test_the_same_changes_while_it_runs_with_partitions_published_by_their_roots(pair):
    subscribed(pair, publish="for all tables with (publish_via_partition_root)")
    running = pair.walbeam.start()
    pair.wait_streaming()
    pair.source.each(*HISTORY)
    pair.wait_caught_up()
    running.stop()
    pair.walbeam.sync()
    assert_same_definitions(pair)
    pair.assert_equal()
