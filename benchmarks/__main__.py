from __future__ import annotations

import shlex
import signal
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import click
import psycopg

from benchmarks import methods
from benchmarks.bench import PUBLISHER_SETTINGS, SETTINGS, Bench
from benchmarks.model import FLOORS, SPARK, WALBEAM, BenchmarkError, Figures, Variant, Workload
from benchmarks.report import Report
from benchmarks.results import Results
from benchmarks.workloads import catalog
from walbeam.demo.servers import Server, find_programs
from walbeam.errors import WalbeamError

RESULTS = Path(__file__).parents[1] / "docs" / "benchmarks.json"
OLDEST_MAJOR = 16  # the first with streaming=parallel
FAILURES = (AssertionError, BenchmarkError, psycopg.Error)  # tests.support reports by assertion

WORKLOADS = catalog(1)
NAMES = list(dict.fromkeys(name for workload in WORKLOADS for name in (workload.group, workload.name)))
VARIANTS = {variant.name: variant for workload in WORKLOADS for variant in workload.variants}
variant_names = click.Choice(list(VARIANTS), case_sensitive=False)


def run_workload(bench: Bench, repeats: dict[Variant, int]) -> dict[str, list[Figures]]:
    """Return the runs of those variants that never failed."""
    runs: dict[str, list[Figures]] = defaultdict(list)
    variants = list(repeats)
    started = time.monotonic()
    methods.prepare(bench, variants)
    click.echo(f"{bench.workload.name}: {bench.workload.title} (prepared in {time.monotonic() - started:.1f} s)")
    for turn in range(max(repeats.values())):
        for variant in [variant for variant in variants[:: -1 if turn % 2 else 1] if turn < repeats[variant]]:
            try:
                figures = methods.measure(bench, variant)
            except FAILURES as error:
                click.echo(f"  {variant.name} FAILED: {error}", err=True)
                variants.remove(variant)
                runs.pop(variant.name, None)
                continue
            runs[variant.name].append(figures)
            click.echo(f"  {variant.name:<11}" + "  ".join(f"{name} {value:.4g}" for name, value in figures.items()))
    return runs


def chosen_variants(workload: Workload, only: tuple[str, ...], without: tuple[str, ...], quick: bool) -> list[Variant]:
    variants = [variant for variant in workload.variants if variant.name not in without]
    if only:
        return [variant for variant in variants if variant.name in only]
    if quick and WALBEAM in variants:
        return [variant for variant in variants if variant in (workload.peer, WALBEAM)]
    return variants


@click.command(epilog=f"NAMES are workloads or their groups: {', '.join(NAMES)}.")
@click.argument("names", nargs=-1, type=click.Choice(NAMES, case_sensitive=False), metavar="[NAMES]...")
@click.option("--repeat", type=click.IntRange(min=1), help="Runs of each subscriber.  [default: 3]")
@click.option("--spark-repeat", type=click.IntRange(min=1), help="Runs on Spark, if they are to be fewer.")
@click.option("--scale", type=click.FloatRange(min=0, min_open=True), default=1.0, help="Multiplies every size.")
@click.option("--only", type=variant_names, multiple=True, help="Run just this variant. Repeatable.")
@click.option("--without", type=variant_names, multiple=True, help="Leave this variant out. Repeatable.")
@click.option("--quick", is_flag=True, help="For tuning: one run each of native and walbeam.")
@click.option("--options", default="", help='More options for `walbeam run`, such as "--writers 4".')
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="The JSON file to merge results into.")
@click.option("--report", is_flag=True, help="Measure nothing; write the page and the chart again.")
def main(
    names: tuple[str, ...],
    repeat: int | None,
    spark_repeat: int | None,
    scale: float,
    only: tuple[str, ...],
    without: tuple[str, ...],
    quick: bool,
    options: str,
    output: Path | None,
    report: bool,
) -> None:
    """Time walbeam beside PostgreSQL's own subscriber, and compare the data after every run.

    Results are merged into docs/benchmarks.json, with a page and a chart beside it. A run with --quick, --options or
    --scale is not, unless --output asks for it.
    """
    if report:
        if not (output or RESULTS).exists():
            raise click.UsageError(f"There are no results in {output or RESULTS} yet.")
        Report(Results(output or RESULTS)).write()
        return
    if find_programs().major < OLDEST_MAJOR:
        raise click.UsageError(f"The benchmark needs PostgreSQL {OLDEST_MAJOR} or later. Set WALBEAM_PG_BIN.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    repeat = repeat or (1 if quick else 3)
    failed = []
    with (
        tempfile.TemporaryDirectory(prefix="walbeam-benchmark-") as scratch,
        Server(PUBLISHER_SETTINGS) as publisher,
        Server(SETTINGS) as target_server,
    ):
        file = output or (Path(scratch, "results.json") if quick or options or scale != 1 else RESULTS)
        results = Results(file, scale)
        for workload in catalog(scale):
            variants = chosen_variants(workload, only, without, quick)
            if not variants or (names and not {workload.name, workload.group} & set(names)):
                continue
            repeats = {variant: {FLOORS: 1, SPARK: spark_repeat}.get(variant) or repeat for variant in variants}
            tuned = replace(workload, walbeam_options=(*workload.walbeam_options, *shlex.split(options)))
            started = time.monotonic()
            try:
                with Bench(publisher, target_server, tuned, Path(scratch)) as bench:
                    runs = run_workload(bench, repeats)
            except FAILURES as error:
                click.echo(f"{workload.name} FAILED: {error}", err=True)
                runs = {}
            failed += [f"{workload.name} ({variant.name})" for variant in variants if variant.name not in runs]
            results.record(workload, {variant.name: runs.get(variant.name, []) for variant in variants})
            ratio = results.ratio(workload)
            click.echo(f"  {f'ratio {ratio:.2f}x, ' if ratio else ''}{time.monotonic() - started:.0f} s in all")
        if file in (output, RESULTS) and file.exists():
            Report(results).write()
            click.echo(f"Wrote {file.with_suffix('.md')}")
    if failed:
        raise click.ClickException(f"No figures for {', '.join(failed)}.")


if __name__ == "__main__":
    try:
        main(prog_name="python -m benchmarks")
    except WalbeamError as error:
        raise SystemExit(str(error)) from None
