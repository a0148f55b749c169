import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import pytest
from apache_beam.io.unbounded_source import UnboundedCountingSource
from apache_beam.testing import test_stream
from apache_beam.transforms import userstate

from tests.runners.graphs import Item, Pinned, pipeline, run_lanes, run_stream
from tests.support.waiting import wait_for
from walbeam.errors import PrerequisiteError, RefusedError, RestartNeeded, TransientError, WalbeamError
from walbeam.runners import UnsupportedFeatureError, open_engine

ERRORS = [
    RefusedError("no such row", conflict="update_missing", table="public.t", lsn=7),
    RestartNeeded("blocked", {5}),
    OSError(errno.ENOSPC, "No space left on device", "spill"),
]


def _facts(error):
    return type(error), str(error), {name: value for name, value in vars(error).items() if name != "__notes__"}


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("place", ["source", "plan", "apply", "shard"])
def test_an_error_reaches_the_caller_unchanged_and_unlogged(engine, error, place, caplog):
    def fail(*_):
        raise error

    runs = {
        "source": lambda: run_stream(engine, map(fail, [0]), print),
        "plan": lambda: run_stream(engine, [[Item(0, 7)]], print, plan=fail),
        "apply": lambda: run_stream(engine, [[Item(0)]], fail),
        "shard": lambda: run_lanes(engine, lambda shard: fail() if shard else shard, 2),
    }
    with pytest.raises(type(error)) as raised:
        runs[place]()
    assert _facts(raised.value) == _facts(error)
    assert not [record for record in caplog.records if record.exc_info]


def test_a_failure_before_a_shuffle_stops_every_lane(engine, tmp_path):
    with pytest.raises(ZeroDivisionError), pipeline(engine, parallelism=2) as p:
        keyed = p | beam.Create(range(4)) | beam.Map(lambda n: (n % 2, 1 / (n - 3)))
        _ = keyed | beam.GroupByKey() | beam.MapTuple(lambda shard, _: (tmp_path / str(shard)).touch())
    assert not list(tmp_path.iterdir())


def test_an_error_that_cannot_travel_keeps_its_message(spark):
    def fail(shard):
        raise RuntimeError("jammed", threading.Lock())

    with pytest.raises(WalbeamError, match=r"RuntimeError: .*jammed"):
        run_lanes(spark, fail, 1)


def test_a_job_that_spark_gives_up_is_a_short_transient_error(spark):
    with pytest.raises(TransientError, match=r"^Spark gave up on a job: Python worker exited") as raised:
        run_lanes(spark, lambda shard: os._exit(1), 1)
    assert "\n" not in str(raised.value)


def test_an_interrupt_ends_the_wait_for_a_job_and_the_engine_goes_on(spark, tmp_path):
    started = tmp_path / "started"
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(run_lanes, spark, lambda shard: started.touch() or time.sleep(120), 1)
        wait_for(started.exists)
        spark.interrupt()
        with pytest.raises(TransientError, match="cancelled"):
            stuck.result(timeout=30)
    assert run_lanes(spark, str, 1) == ["0"]


@pytest.mark.parametrize("pinned", [False, True])
def test_dofns_are_torn_down_after_a_failure(engine, tmp_path, pinned):
    class Fail(beam.DoFn):
        def process(self, element):
            raise TransientError("away")

        def teardown(self):
            (tmp_path / "closed").touch()

    with pytest.raises(TransientError, match="away"), pipeline(engine) as p:
        _ = p | beam.Impulse() | (Pinned(beam.ParDo(Fail())) if pinned else beam.ParDo(Fail()))
    assert (tmp_path / "closed").exists()


class _Sorted(beam.DoFn):
    ordered = beam.DoFn.StateParam(userstate.OrderedListStateSpec("ordered", beam.coders.VarIntCoder()))

    def process(self, element, ordered=ordered):
        yield element


def _windowed_side_input(p):
    windowed = p | beam.io.Read(UnboundedCountingSource(1)) | beam.WindowInto(beam.window.FixedWindows(1))
    return windowed | beam.Map(max, beam.pvalue.AsSingleton(windowed))


@pytest.mark.parametrize(
    ("build", "feature"),
    [
        (lambda p: p | beam.Create([(1, 1)]) | beam.ParDo(_Sorted()), "ordered list state"),
        (lambda p: p | test_stream.TestStream().add_elements([1]), "the transform beam:transform:teststream"),
        (_windowed_side_input, "a windowed side input from an unbounded collection"),
    ],
)
def test_an_unsupported_feature_is_named(engine, build, feature):
    with pytest.raises(UnsupportedFeatureError, match=f"do not support {feature}"), pipeline(engine) as p:
        build(p)


def test_an_unknown_engine_is_refused():
    with pytest.raises(PrerequisiteError, match="Use direct or spark"):
        open_engine("flink")


def test_the_check_of_a_shared_directory_leaves_nothing(engine, tmp_path):
    engine.check_shared(str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_directory_that_cannot_be_written_is_refused(spark, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PrerequisiteError, match=r"cannot write to .*--spill-dir"):
        spark.check_shared(str(tmp_path / "file" / "spill"))
