"""`walbeam run`"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from walbeam.cli.common import Parsed, together, with_runner, with_subscription
from walbeam.options import (
    Origin,
    RunOptions,
    Subscription,
    parse_choice,
    parse_conflict_rules,
    parse_size,
    parse_streaming,
)

_DEFAULTS = RunOptions()
_LONGEST_STOP_S = 10.0  # stopping at any moment is safe, and the next run cleans up
_ECHO_S = 0.5  # a wrapper may pass on a signal that this process has also had
_option = partial(click.option, show_default=True)

# What a run needs of the servers depends on these, so `check` takes them too.
demanding_options = together(
    _option(
        "--streaming",
        type=Parsed("[off|on|parallel|auto]", parse_streaming),
        default=str(_DEFAULTS.streaming),
        help="When large transactions are applied: `parallel` before they commit, `on` at their commit.",
    ),
    _option(
        "--max-parallel-workers",
        default=_DEFAULTS.max_parallel_workers,
        metavar="N",
        help="Writers for streamed transactions. 0 always spills.",
    ),
    _option(
        "--writers", type=int, metavar="N", help="Writers for ordinary transactions.  [default: 2 if there is room]"
    ),
    _option(
        "--max-sync-workers",
        default=_DEFAULTS.max_sync_workers,
        metavar="N",
        help="Tables or ranges that are copied at once.",
    ),
    _option("--two-phase", is_flag=True, default=None, help="Prepare on the target when the publisher prepares."),
    _option(
        "--origin",
        type=Parsed("[any|none]", partial(parse_choice, Origin)),
        help="`none` takes only changes made on the publisher itself.",
    ),
    _option("--failover", is_flag=True, default=None, help="Make a slot that survives the promotion of a standby."),
    _option(
        "--copy-data/--no-copy-data", default=True, help="Whether the first run copies the rows that are there already."
    ),
    _option(
        "--copy-schema/--no-copy-schema",
        default=None,
        help="Create what the target lacks, with its owners and grants. It is stored.",
    ),
    _option("--no-owner", is_flag=True, default=None, help="Leave what --copy-schema creates to the target's role."),
    _option("--follow-ddl", is_flag=True, default=None, help="Carry schema changes over too. It is stored."),
)


@click.command()
@with_subscription()
@demanding_options
@_option("--until", metavar="[now|LSN]", help="Exit once all tables are ready and that position is applied.")
@_option("--disable-on-error", is_flag=True, help="Exit at a refused transaction, instead of retrying it.")
@_option("--on-conflict", multiple=True, metavar="TYPE=ACTION", help="Repeatable. The action is stop, skip or apply.")
@_option(
    "--spill-after",
    type=Parsed("SIZE", parse_size),
    default=f"{_DEFAULTS.spill_after >> 20}MB",
    help="Memory for one buffered transaction.",
)
@_option(
    "--spill-dir",
    metavar="DIR",
    help="Where spill files go. All Spark executors must share it.  [default: the temporary directory]",
)
@_option("--change-log", metavar="DIR", help="Also write every committed change to Parquet files there.")
@with_runner
@_option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve /metrics and /health there. 0 picks a free port.",
)
@_option("--metrics-host", default="127.0.0.1", metavar="ADDRESS", help="Where the metrics port listens.")
def run(
    subscription: Subscription,
    runner: str,
    spark_master: str | None,
    on_conflict: tuple[str, ...],
    metrics_port: int | None,
    metrics_host: str,
    **chosen: Any,
) -> None:
    """Subscribe if new, copy the tables, then follow the publisher.

    \b
    Example:
      walbeam run --source postgresql://db1/shop --target postgresql://db2/shop --publication shop
    """
    options = RunOptions(on_conflict=parse_conflict_rules(on_conflict), **chosen)
    _on_stop(lambda *_: sys.exit(0))
    with ExitStack() as resources:
        if metrics_port is not None:
            from walbeam.cli.metrics import serve_metrics

            resources.enter_context(serve_metrics(subscription, metrics_host, metrics_port))
        follow(subscription, options, runner, spark_master)


def _on_stop(handler: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)


def follow(subscription: Subscription, options: RunOptions, runner: str, spark_master: str | None) -> None:
    from walbeam.pipelines.run.subscriber import Subscriber, open_engine

    with open_engine(runner, spark_master) as engine:
        subscriber = Subscriber(subscription, options, engine)
        _on_stop(_stopper(subscriber.stop))
        subscriber.run()


def _stopper(stop: Callable[[], None]) -> Callable[[int, object], None]:
    """A stop can wait for a server that does not answer, so a second Ctrl-C or a time limit ends the wait."""
    first: float | None = None

    def handle(number: int, _: object) -> None:
        nonlocal first
        first = first or time.monotonic()
        if number == signal.SIGINT and time.monotonic() - first > _ECHO_S:
            raise KeyboardInterrupt
        threading.Thread(target=stop).start()  # setting an event takes a lock, which the interrupted thread may hold
        giving_up = threading.Timer(_LONGEST_STOP_S, os._exit, [0])
        giving_up.daemon = True
        giving_up.start()

    return handle
