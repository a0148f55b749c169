from dataclasses import replace

import pytest

from tests.support.slow import slow
from tests.torture.scenario import Scenario
from tests.torture.torture import Torture

SHORT = [
    *("end a writer", "publish a table", "end the sender", "kill walbeam", "end any backend", "crash the target"),
    *("resync a table", "end a writer", "crash the publisher"),
]


@pytest.fixture
def own_pair(make_pair, make_server):
    return make_pair(make_server(), make_server())


def draw(pair, seed, runner="direct", large=True):
    return Scenario.draw(seed, pair.source.server.programs.major, runner, large)


def test_the_target_shows_only_committed_states_through_random_faults(own_pair):
    scenario = replace(draw(own_pair, 3, large=False), change_log=True)
    summary = Torture(own_pair, 3, 4, scenario).run(SHORT)
    assert summary["states seen"] > len(SHORT)
    assert summary["nstream_commit"] > 0
    assert summary["changes logged"] > 0


@slow
@pytest.mark.parametrize("runner", ["direct", "spark"])
def test_backlogs_and_copies_survive_interruptions(own_pair, runner):
    scenario = draw(own_pair, 2, runner)
    large_table = replace(scenario.large_table, identity="primary key", twins=False)
    scenario = replace(scenario, two_phase=False, change_log=False, large_table=large_table)
    summary = Torture(own_pair, 2, 1, scenario).run(["interrupt a copy", "build a backlog", "interrupt a copy"])
    assert summary["copies resumed"] > 0


@slow
def test_schema_changes_survive_random_faults(own_pair):
    scenario = replace(draw(own_pair, 5, large=False), follow_ddl=True)
    assert Torture(own_pair, 5, 2, scenario).run(SHORT)["statements of migrations"] > len(SHORT)
