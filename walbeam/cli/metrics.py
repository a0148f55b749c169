"""Serves a subscription's status as Prometheus metrics, and a health check. Each request reads the servers afresh."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from walbeam.cli.logs import log
from walbeam.errors import PrerequisiteError
from walbeam.io.state.store import TableState
from walbeam.options import Conflict, Subscription
from walbeam.pipelines.commands.status import ERROR_COUNTERS, STREAM_COUNTERS, Status, try_status
from walbeam.protocol.lsn import parse_lsn


class _Endpoint(Collector):
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._reading = threading.Lock()  # however many ask, they take one connection on each server
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._metrics = make_wsgi_app(registry)

    def __call__(self, request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path = request["PATH_INFO"].rstrip("/")
        if path == "/metrics":
            return self._metrics(request, respond)  # type: ignore[no-any-return]
        code, text = "404 Not Found", "Ask for /metrics or /health."
        if path == "/health":
            status = self._read()  # the cause stays out of the answer, since an error can quote rows
            code = "200 OK" if status and status.healthy else "503 Service Unavailable"
            text = status.state if status else "unknown"
        respond(code, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{text}\n".encode()]

    def _read(self) -> Status | None:
        with self._reading:
            reading = try_status(self._subscription)
        return None if isinstance(reading, str) else reading

    def collect(self) -> Iterator[Metric]:
        status, gauge, counter = self._read(), self._gauge, self._counter
        yield gauge("healthy", "1 while /health answers 200.", bool(status and status.healthy))
        if status is None:
            return
        stats, states = status.stats, Counter(status.tables.values())
        copied = sum(copy["copied_rows"] for copy in status.copies.values())
        expected = sum(copy["expected_rows"] for copy in status.copies.values())
        yield gauge("applied_lsn", "The position that the target has stored.", parse_lsn(status.applied_lsn))
        yield gauge("lag_bytes", "WAL on the publisher past that position.", status.lag_bytes)
        yield gauge("lag_seconds", "Since the target last had all that the publisher had.", status.lag_seconds)
        yield gauge("retained_wal_bytes", "WAL that the subscription's slots hold back.", status.retained_wal_bytes)
        yield gauge("tables", "Tables in each state.", {state: states[state] for state in TableState}, "state")
        drifted = dict.fromkeys(status.drifted_tables, 1)
        yield gauge("drifted_tables", "Tables whose definition has changed without sending rows.", len(drifted))
        yield gauge("table_drifted", "1 for each of those tables.", drifted, "table")
        yield gauge("copy_rows", "Rows of the copies under way.", {"copied": copied, "expected": expected}, "kind")
        yield gauge("writers", "Connected writers.", len(status.writers))
        yield gauge("lock_waits", "Writers that wait for someone else's lock.", len(status.lock_waits))
        yield gauge("open_streams", "Streamed transactions that have not ended.", status.open_streams)
        yield gauge("spill_bytes", "The size of the spill files.", status.spill_bytes)
        yield counter("transactions", "Transactions applied.", status.transactions)
        yield counter("changes", "Row changes applied.", status.changes)
        streams = {name.removeprefix("nstream_"): stats[name] for name in STREAM_COUNTERS}
        yield counter("streams", "Streamed transactions, by route and by stage.", streams, "event")
        yield counter("conflicts", "Conflicts, by type.", {kind: stats[kind] for kind in Conflict}, "type")
        errors = {name.removesuffix("_error"): stats[name] for name in ERROR_COUNTERS}
        yield counter("errors", "Other refused transactions, and failed copies.", errors, "stage")

    def _gauge(self, name: str, text: str, values: float | Mapping[str, float] | None, *label: str) -> Metric:
        return self._fill(GaugeMetricFamily(f"walbeam_{name}", text, labels=["subscription", *label]), values)

    def _counter(self, name: str, text: str, values: float | Mapping[str, float], *label: str) -> Metric:
        return self._fill(CounterMetricFamily(f"walbeam_{name}", text, labels=["subscription", *label]), values)

    def _fill(
        self, family: GaugeMetricFamily | CounterMetricFamily, values: float | Mapping[str, float] | None
    ) -> Metric:
        """A value that is not known has no sample."""
        if isinstance(values, Mapping):
            for label, value in values.items():
                family.add_metric([self._subscription.name, str(label)], value)
        elif values is not None:
            family.add_metric([self._subscription.name], values)
        return family


@contextmanager
def serve_metrics(subscription: Subscription, host: str, port: int) -> Iterator[None]:
    try:
        server, _ = start_http_server(port, host, CollectorRegistry())
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PrerequisiteError(
            f"Cannot serve metrics on {host}, port {port}: {cause}. Give another --metrics-port or --metrics-host."
        ) from None
    with server:
        server.set_app(_Endpoint(subscription))
        server.handle_error = lambda *_: log.debug("A request for metrics failed:", exc_info=True)  # type: ignore[method-assign]
        log.info("Serving /metrics and /health on %s, port %d.", host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()
