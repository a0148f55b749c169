"""A stream recorded from a real server goes through Dispatch and Plan on Beam's own runners too."""

import os
from dataclasses import replace

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import walbeam
from tests.support.pair import PUBLICATION
from walbeam.protocol.runs import Kind
from walbeam.transforms.wiring import wire

JOB_SERVER_VARIABLE = "WALBEAM_TEST_SPARK_JOB_SERVER"
COMMITTED_CHANGES = 10 + 3000 + 2000 + 5
_tapped = []


def _tap(run):
    _tapped.append(run)
    return run


@pytest.fixture
def recording(pair):
    """Ordinary transactions, and streamed ones that are rolled back in part and in whole."""

    def wire_with_tap(pipeline, ports):
        wire(pipeline, replace(ports, step="Tap" >> beam.Map(_tap)))

    def sync():
        subscription = walbeam.Subscription(pair.source.dsn, pair.target.dsn, PUBLICATION, pair.name)
        _tapped.clear()
        walbeam.Subscriber(subscription, walbeam.RunOptions(streaming="on", until="now"), wiring=wire_with_tap).run()

    def insert(first, count):
        return f"insert into t select n, repeat('x', 100) from generate_series({first}, {first + count - 1}) n"

    pair.create("create table t (id int primary key, note text)")
    sync()
    pair.source.each(
        insert(0, 10),
        f"begin; {insert(100, 3000)}; savepoint s; {insert(5000, 2000)}; rollback to s; {insert(8000, 2000)}; commit",
        f"begin; {insert(20000, 3000)}; rollback",
        "delete from t where id < 5",
    )
    sync()
    assert {Kind.BLOCK, Kind.SEGMENT, Kind.FINISH} <= {run.kind for run in _tapped}
    return list(_tapped)


def _changes(batch):
    return batch.changes


def _replay(pipeline, recording, spill_dir):
    with pipeline as p:
        runs = p | beam.Create(recording) | beam.Map(lambda run: beam.window.TimestampedValue(run, run.sequence))
        batches = runs | walbeam.Dispatch(str(spill_dir / "spill")) | walbeam.Plan()
        numbers = batches | "Numbers" >> beam.Map(lambda batch: batch.run.sequence)
        assert_that(numbers, equal_to([run.sequence for run in recording]), label="Each run once")
        assert_that(batches | beam.Map(_changes) | beam.CombineGlobally(sum), equal_to([COMMITTED_CHANGES]))


def test_on_beams_direct_engine(recording, tmp_path):
    _replay(beam.Pipeline(FnApiRunner(), PipelineOptions(flags=[])), recording, tmp_path)


@pytest.mark.skipif(JOB_SERVER_VARIABLE not in os.environ, reason=f"{JOB_SERVER_VARIABLE} names no job server jar")
def test_on_beams_spark_runner(recording, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    options = PipelineOptions(
        flags=[],
        runner="SparkRunner",
        spark_job_server_jar=os.environ[JOB_SERVER_VARIABLE],
        spark_master_url="local[2]",
        environment_type="LOOPBACK",
    )
    _replay(beam.Pipeline(options=options), recording, tmp_path)
