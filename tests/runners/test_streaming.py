import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import psutil
import pytest
from apache_beam.io.unbounded_source import UnboundedCountingSource
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms import userstate

from tests.runners.graphs import Item, pipeline, plan, run_lanes, run_stream
from tests.support.waiting import wait_for


def test_each_epoch_is_finished_before_the_next_is_read(engine):
    events = []

    def epochs():
        for items in ([Item(0), Item(1, 7), Item(2, 8)], [], [Item(3, 7), Item(4, 7, True)], [Item(5, 8, True)]):
            events.append("read")
            yield items

    def observe(planned, sequence):
        events.append(({item.number: item.released for item in planned}, sequence))

    result = run_stream(engine, epochs(), observe)

    assert events == [
        "read",
        ({0: (), 1: (), 2: ()}, [0, 1, 2]),
        "read",
        "read",
        ({3: (), 4: (1, 3, 4)}, [3, 4]),
        "read",
        ({5: (2, 5)}, [5]),
    ]
    assert [counter.committed for counter in result.metrics().query()["counters"]] == [6]


@pytest.mark.parametrize("keyed", [False, True])
def test_spark_spreads_an_epoch_over_its_workers(spark, keyed):
    if os.cpu_count() == 1:
        pytest.skip("a local Spark gives a stream one task for each core")
    processes = set()

    def slow_plan(dispatched):
        time.sleep(0.1)
        return plan(dispatched)

    items = [Item(number, number if keyed else None) for number in range(4)]
    run_stream(spark, [items], lambda planned, _: processes.update(item.process for item in planned), plan=slow_plan)
    assert len(processes) > 1
    assert os.getpid() not in processes


def test_spark_runs_one_named_job_for_an_epoch_and_none_for_an_empty_one(spark):
    store = spark.context._jsc.sc().statusStore()
    run_stream(spark, [[], [Item(0), Item(1, 7)], [], [], [Item(2, 7, True)], []], lambda *_: None, name="counted")

    spark.context._jsc.sc().listenerBus().waitUntilEmpty()
    jobs = store.jobsList(None)
    jobs = [jobs.apply(index) for index in range(jobs.size())]
    ours = [job for job in jobs if "counted" in job.description().toString()]
    assert [(job.description().get(), job.stageIds().size()) for job in ours] == 2 * [
        ("counted: Dispatch, Flatten, Plan", 1)
    ]


def test_a_task_that_spark_runs_again_changes_state_once(spark, tmp_path):
    crashed = tmp_path / "crashed"
    released = []

    def crash_once(dispatched):
        if dispatched[0].number == 1 and not crashed.exists():
            crashed.touch()
            os._exit(1)
        return plan(dispatched)

    epochs = [[Item(0, 7)], [Item(1, 7)], [Item(2, 7, True)]]
    run_stream(spark, epochs, lambda planned, _: released.extend(planned[0].released), plan=crash_once)
    assert crashed.exists()
    assert released == [0, 1, 2]


def test_timers_wait_for_their_own_clock(engine):
    class Ring(beam.DoFn):
        BY_EVENT = userstate.TimerSpec("event", userstate.TimeDomain.WATERMARK)
        BY_WALL = userstate.TimerSpec("wall", userstate.TimeDomain.REAL_TIME)
        SEEN = userstate.CombiningValueStateSpec("seen", sum)
        event, wall, seen = beam.DoFn.TimerParam(BY_EVENT), beam.DoFn.TimerParam(BY_WALL), beam.DoFn.StateParam(SEEN)

        def process(self, keyed, timestamp=beam.DoFn.TimestampParam, event=event, wall=wall, seen=seen):
            seen.add(1)
            if keyed[1] == 0:
                event.set(timestamp + 2)
                wall.set(time.time() - 1, dynamic_timer_tag="past")
                wall.set(time.time() + 3600, dynamic_timer_tag="future")

        @userstate.on_timer(BY_EVENT)
        def on_event(self, seen=seen):
            yield "event", seen.read()

        @userstate.on_timer(BY_WALL)
        def on_wall(self, tag=beam.DoFn.DynamicTimerTagParam, seen=seen):
            yield tag, seen.read()

    # Element n comes alone, with timestamp and watermark n.
    source = beam.io.unbounded_source.ReadFromUnboundedSource(UnboundedCountingSource(6), max_records_per_bundle=1)
    with pipeline(engine) as p:
        rung = p | source | beam.WithKeys(0) | beam.ParDo(Ring())
        assert_that(rung, equal_to([("past", 1), ("event", 4), ("future", 6)]))


def test_a_long_batch_does_not_hold_a_stream_up(engine, tmp_path):
    shards = os.cpu_count() + 1
    done = tmp_path / "done"
    applied = threading.Event()

    def block(shard):
        (tmp_path / f"shard-{shard}").touch()
        wait_for(done.exists)
        return shard

    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(run_lanes, engine, block, shards)
        try:
            wait_for(lambda: len(list(tmp_path.glob("shard-*"))) == shards, "all shards to run at once")
            run_stream(engine, [[Item(0)]], lambda *_: applied.set())
            assert applied.is_set()
            assert not batch.done()
        finally:
            done.touch()
        assert sorted(batch.result()) == list(range(shards))


def _usage_over(engine, epochs, measure):
    """Return measure() after a quarter of the epochs and after the last. Each epoch opens a key and ends one."""
    samples = []

    def script():
        for n in range(epochs):
            if n in (epochs // 4, epochs - 1):
                gc.collect()
                samples.append(measure())
            yield [Item(2 * n, n + 1, payload=os.urandom(50_000)), Item(2 * n + 1, n, last=True)]

    run_stream(engine, script(), lambda *_: None)
    return samples


def _python_usage():
    return sys.getallocatedblocks(), psutil.Process().memory_info().rss


def test_memory_is_flat_over_20000_epochs(direct):
    (blocks_before, rss_before), (blocks_after, rss_after) = _usage_over(direct, 20_000, _python_usage)
    assert blocks_after - blocks_before < 1000
    assert rss_after - rss_before < 8 << 20


def test_the_spark_driver_keeps_nothing_of_2000_epochs(spark):
    jvm = spark.context._jvm

    def is_cleaned():
        # Spark drops a job's broadcast once the JVM has collected the job.
        jvm.System.gc()
        storage = spark.context._jsc.sc().getExecutorMemoryStatus().values().head()
        return storage._1() - storage._2() < 200_000

    def measure():
        time.sleep(1.5)  # py4j releases Java objects once a second
        wait_for(is_cleaned, "Spark to drop its broadcasts", interval=0.5)
        jvm.System.gc()
        runtime = jvm.Runtime.getRuntime()
        return runtime.totalMemory() - runtime.freeMemory(), *_python_usage()

    (heap_before, blocks_before, rss_before), (heap_after, blocks_after, rss_after) = _usage_over(spark, 2000, measure)
    assert heap_after - heap_before < 8 << 20
    assert blocks_after - blocks_before < 1500
    assert rss_after - rss_before < 8 << 20
    assert spark.context._jsc.getPersistentRDDs().isEmpty()
