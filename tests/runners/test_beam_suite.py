"""Beam's own tests for a runner, from the installed package."""

import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import pytest

from walbeam.runners.direct import DirectEngine

with warnings.catch_warnings(action="ignore", category=pytest.PytestUnknownMarkWarning):
    from apache_beam.runners.portability.fn_api_runner import fn_runner_test

pytestmark = pytest.mark.filterwarnings("ignore:Input to operation .* must be rebatched")

UNSUPPORTED = {
    "test_draining_sdf_with_sdf_initiated_checkpointing": "draining",
    "test_pack_combiners": "combiner packing",
    "test_sdf_default_truncate_when_bounded": "draining",
    "test_sdf_default_truncate_when_unbounded": "draining",
    "test_sdf_with_truncate": "draining",
}
# These follow the wall clock for up to 14 s each, so they run together.
SLOW = [
    "test_pardo_et_timer_with_no_firing",
    "test_pardo_et_timer_with_no_reset",
    "test_pardo_et_timer_with_no_reset_and_no_clear",
    "test_sliding_windows",
]
NAMES = unittest.TestLoader().getTestCaseNames(fn_runner_test.FnApiRunnerTest)


def run_case(engine, name):
    class OnEngine(fn_runner_test.FnApiRunnerTest):
        def create_pipeline(self, is_drain=False):
            assert not is_drain
            return beam.Pipeline(runner=engine.runner(name, parallelism=2), argv=[])

    OnEngine(name).debug()


@pytest.mark.parametrize("name", [name for name in NAMES if name not in SLOW])
def test_beam_case(engine, name):
    if name in UNSUPPORTED:
        pytest.skip(f"the runners have no {UNSUPPORTED[name]}")
    if name == "test_batch_rebatch_pardos" and not isinstance(engine, DirectEngine):
        pytest.skip("it expects a warning in the driver, and on Spark an executor gives it")
    run_case(engine, name)


def test_beam_cases_that_follow_the_clock(direct, spark):
    with ThreadPoolExecutor(2 * len(SLOW)) as pool:
        for run in [pool.submit(run_case, engine, name) for engine in (direct, spark) for name in SLOW]:
            run.result()
