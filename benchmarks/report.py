"""Turns the results into a page of tables and a chart."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from pathlib import Path

from benchmarks.model import DUMP, FLOORS, LAUNCH, NATIVE, SPARK, WALBEAM, Method, Workload
from benchmarks.results import Results
from benchmarks.workloads import catalog

MEAN_GOAL = 2
NONE = "-"
PAGE = Path(__file__).with_name("page.md")


def _shown(value: float | None, form: str = "{:.2f}", times: float = 1) -> str:
    return NONE if value is None else form.format(value * times)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    measured = [row for row in rows if set(row[1:]) != {NONE}]
    if not measured:
        return "Not measured."
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *measured))


def _verdict(ratio: float | None, goal: float | None) -> list[str]:
    if ratio is None or goal is None:
        return [_shown(ratio, "{:.2f}x"), NONE]
    return [f"**{ratio:.2f}x**", f"{goal:g}x, {'met' if ratio >= goal else 'missed'}"]


class Report:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.workloads = catalog(results.data["scale"])

    def write(self) -> None:
        file = self.results.file
        file.with_suffix(".md").write_text(self.page())
        self.chart(file.with_suffix(".png"))

    def page(self) -> str:
        return PAGE.read_text().format(
            **self.results.data,
            stem=self.results.file.stem,
            headline=self._ratios(self._group("headline"), self._mean()),
            floors=self._floors(),
            latency=self._ratios(self._using(Method.LARGE_COMMIT)),
            small_commits=self._small_commits(),
            wide=self._ratios(self._group("wide")),
            sync=self._ratios(self._group("sync")),
            whole_database=self._ratios(self._using(Method.WHOLE_DATABASE)),
            options=self._options(),
            spark=self._spark(),
            idle=self._idle(),
        )

    def _group(self, name: str) -> list[Workload]:
        return [workload for workload in self.workloads if workload.group == name]

    def _using(self, method: Method) -> list[Workload]:
        return [workload for workload in self.workloads if workload.method is method]

    def _figure(self, workload: Workload, variant: str, figure: str, form: str = "{:.2f}", times: float = 1) -> str:
        return _shown(self.results.median(workload, variant, figure), form, times)

    def _seconds(self, workload: Workload, variant: str) -> str:
        """The median, and the range of the runs or the warning that there was only one."""
        times = [run["seconds"] for run in self.results.runs(workload, variant)]
        if not times:
            return NONE
        spread = f"{min(times):.1f}-{max(times):.1f}" if len(times) > 1 else "one run"
        return f"{statistics.median(times):.2f} ({spread})"

    def _mean(self) -> list[list[str]]:
        counted = [workload for workload in self.workloads if workload.in_mean]

        def mean(variant: str) -> float | None:
            ratios = [self.results.ratio(workload, NATIVE.name, variant) for workload in counted]
            return statistics.geometric_mean(ratios) if all(ratios) else None

        if not mean(WALBEAM.name):
            return []
        cells = [*_verdict(mean(WALBEAM.name), MEAN_GOAL), _shown(mean(LAUNCH.name), "{:.2f}x")]
        return [[f"Geometric mean of the first {len(counted)}", "", "", *cells, "", ""]]

    def _ratios(self, workloads: list[Workload], more: Iterable[list[str]] = ()) -> str:
        rows = [
            [
                workload.title,
                self._seconds(workload, workload.peer.name),
                self._seconds(workload, WALBEAM.name),
                *_verdict(self.results.ratio(workload), workload.goal),
                _shown(self.results.ratio(workload, fast=LAUNCH.name), "{:.2f}x"),
                self._figure(workload, WALBEAM.name, "cpu"),
                self._figure(workload, WALBEAM.name, "memory", "{:.0f}"),
            ]
            for workload in workloads
        ]
        peer = f"{workloads[0].peer.title}, s"
        header = ["Workload", peer, "walbeam, s", "Ratio", "Goal", "Ratio from launch", "CPU, s", "Peak MB"]
        return _table(header, [*rows, *more])

    def _floors(self) -> str:
        rows = [
            [workload.title, *(self._figure(workload, FLOORS.name, figure) for figure in ("read", "write"))]
            for workload in self.workloads
        ]
        return _table(["Workload", "Publisher alone, s", "Target alone, s"], rows)

    def _small_commits(self) -> str:
        rows = [
            [variant.title, *(self._figure(workload, variant.name, name, "{:.1f}", 1000) for name in ("median", "p99"))]
            for workload in self._using(Method.SMALL_COMMITS)
            for variant in workload.variants
        ]
        return _table(["Subscriber", "Median, ms", "99th percentile, ms"], rows)

    def _options(self) -> str:
        rows = [
            [
                f"{workload.title}, {variant.title}",
                self._seconds(workload, variant.name),
                _shown(self.results.ratio(workload, variant.name, _baseline(workload)), "{:.2f}x"),
                self._figure(workload, variant.name, "cpu"),
                self._figure(workload, variant.name, "memory", "{:.0f}"),
            ]
            for workload in self.workloads
            for variant in workload.variants
            if variant not in (NATIVE, DUMP, WALBEAM, LAUNCH, SPARK, FLOORS)
        ]
        return _table(["Run", "Seconds", "Time against the baseline", "CPU, s", "Peak MB"], rows)

    def _spark(self) -> str:
        rows = [
            [
                workload.title,
                self._seconds(workload, SPARK.name),
                _shown(self.results.ratio(workload, SPARK.name, WALBEAM.name), "{:.2f}x"),
                _shown(self.results.ratio(workload, NATIVE.name, SPARK.name), "{:.2f}x"),
                self._figure(workload, SPARK.name, "startup"),
                self._figure(workload, SPARK.name, "driver_cpu", times=1e6 / workload.changes),
                self._figure(workload, SPARK.name, "driver_memory", "{:.0f}"),
            ]
            for workload in self.workloads
            if workload.method in (Method.BACKLOG, Method.COPY, Method.VERIFY)
        ]
        header = ["Workload", "Spark, s", "Time against `direct`", "Ratio to native", "Start-up, s"]
        return _table([*header, "Driver CPU, s per million rows", "Driver peak MB"], rows)

    def _idle(self) -> str:
        rows = [
            [
                variant.title,
                self._figure(workload, variant.name, "core_share", "{:.1%}"),
                self._figure(workload, variant.name, "memory", "{:.0f}"),
            ]
            for workload in self._using(Method.IDLE)
            for variant in workload.variants
        ]
        return _table(["Subscriber", "Share of a core", "Peak MB"], rows)

    def chart(self, file: Path) -> None:
        from matplotlib.figure import Figure  # slow to import, and a quick run needs no chart

        against_native = (workload for workload in self.workloads if workload.peer == NATIVE)
        shown = [(workload, ratio) for workload in against_native if (ratio := self.results.ratio(workload))]
        figure = Figure(figsize=(10, 1.3 + 0.28 * len(shown)), layout="constrained")
        axes = figure.subplots()
        axes.set_xscale("log", base=2)
        for position, (workload, ratio) in enumerate(shown):
            bar = axes.barh(position, ratio - 1, left=1, color="#2b7bba" if ratio >= 1 else "#d1603d")
            axes.bar_label(bar, [f"{ratio:.2f}x"], padding=3, fontsize=8)
            if workload.goal:
                axes.plot([workload.goal] * 2, [position - 0.45, position + 0.45], color="black", linewidth=1)
        axes.set_yticks(range(len(shown)), [workload.title.replace("`", "") for workload, _ in shown], fontsize=8)
        axes.set_xlabel("Native's time divided by walbeam's (black: the goal)")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.use_sticky_edges = False
        axes.margins(x=0.15, y=0.01)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(file, dpi=110)


def _baseline(workload: Workload) -> str:
    """walbeam with its default options, or else the workload's first variant."""
    return (WALBEAM if WALBEAM in workload.variants else workload.variants[0]).name
