from dataclasses import replace

import pytest

from tests.differential.batch import Servers, installed_majors, run_batch
from tests.differential.case import Change
from tests.differential.draw import draw_case, draw_setting
from tests.differential.report import describe_failure

SEED = 1


@pytest.fixture(scope="module")
def servers():
    with Servers() as started:
        yield started


@pytest.mark.parametrize(("batch", "choose_publisher"), [(0, min), (1, max)])
def test_walbeam_agrees_with_the_publisher_and_the_native_subscriber(servers, batch, choose_publisher):
    majors = installed_majors()
    setting = draw_setting(SEED, batch, [choose_publisher(majors)], majors[-1:], servers.has_icu)
    setting = replace(setting, binary=bool(batch))
    cases = {number: draw_case(SEED, number, setting) for number in range(20 * batch, 20 * batch + 20)}
    outcome = run_batch(servers, setting, list(cases.values()))
    assert not outcome.failures, "\n".join(
        describe_failure(SEED, setting, cases[n], f) for n, f in outcome.failures.items()
    )
    assert outcome.counts["cases beside native"] > 12


def test_a_case_that_stops_the_subscribers_or_goes_wrong_is_named_and_hides_no_other(servers):
    newest = installed_majors()[-1:]
    setting = replace(draw_setting(SEED, 0, newest, newest, servers.has_icu), live=False)

    def with_target(number, *statements):
        case = draw_case(SEED, number, setting)
        plain = {side: replace(getattr(case, side), layout="plain") for side in ("source", "target")}
        plain["target"] = replace(plain["target"], extras=statements)
        return replace(case, **plain, row_filter="", inserts_only=False, copied=0, history=((Change("insert", 0, 9),),))

    cases = [with_target(0, "alter table {0} add check (p < 0)"), with_target(1)]
    # Unlike the native subscriber, walbeam fires rules.
    swallow = "create rule r as on insert to {0} do also delete from {0}; alter table {0} enable always rule r"
    outcome = run_batch(servers, setting, [*cases, with_target(2, swallow)])
    assert sorted(outcome.failures) == [0, 2]
    assert "status 3" in outcome.failures[0] and "differs from the publisher" in outcome.failures[2]
    assert list(outcome.native_faults) == [0]
