import pytest

from tests.support.slow import slow
from tests.torture.torture import Torture


@pytest.mark.parametrize(("seed", "writers"), [(3, 4), pytest.param(2, 1, marks=slow)])
def test_the_target_shows_only_committed_states_through_random_faults(make_pair, make_server, seed, writers):
    summary = Torture(make_pair(make_server(), make_server()), seed, writers).run(faults=12)
    assert summary["states seen"] > 12
    assert summary["nstream_commit"] > 0
