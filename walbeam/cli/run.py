from __future__ import annotations

import signal
import sys
import threading
from functools import partial
from typing import Any

import click

from walbeam.cli.common import Parsed, with_subscription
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


@click.command()
@with_subscription()
@click.option(
    "--streaming",
    type=Parsed("off|on|parallel|auto", parse_streaming),
    default=_DEFAULTS.streaming,
    show_default=True,
    help="How large transactions are applied: `parallel` before they commit, `on` from memory and files at their commit.",
)
@click.option(
    "--max-parallel-workers",
    default=_DEFAULTS.max_parallel_workers,
    show_default=True,
    help="Writers for streamed transactions. 0 always spills.",
)
@click.option("--writers", default=_DEFAULTS.writers, show_default=True, help="Writers for ordinary transactions.")
@click.option(
    "--max-sync-workers",
    default=_DEFAULTS.max_sync_workers,
    show_default=True,
    help="Tables or ranges that are copied at once.",
)
@click.option(
    "--spill-after",
    type=Parsed("size", parse_size),
    default=f"{_DEFAULTS.spill_after >> 20}MB",
    show_default=True,
    help="Memory for one buffered transaction.",
)
@click.option(
    "--spill-dir",
    metavar="DIR",
    help="Where spill files go. All Spark executors must share it.  [default: the temporary directory]",
)
@click.option("--change-log", metavar="DIR", help="Also write every committed change to Parquet files there.")
@click.option("--until", metavar="now|LSN", help="Exit once all tables are ready and that position is applied.")
@click.option(
    "--runner", type=click.Choice(["direct", "spark"], case_sensitive=False), default="direct", show_default=True
)
@click.option("--spark-master", metavar="URL", help="A Spark cluster. Without it, --runner spark starts a local Spark.")
@click.option("--two-phase", is_flag=True, default=None, help="Prepare on the target when the publisher prepares.")
@click.option(
    "--origin",
    type=Parsed("any|none", partial(parse_choice, Origin)),
    help="`none` takes only changes made on the publisher itself.",
)
@click.option("--failover", is_flag=True, default=None, help="Make a slot that survives the promotion of a standby.")
@click.option(
    "--copy-data/--no-copy-data", default=True, help="Whether the first run copies the rows that are there already."
)
@click.option("--copy-schema", is_flag=True, help="Create missing tables with pg_dump.")
@click.option("--disable-on-error", is_flag=True, help="Exit at a refused transaction, instead of retrying it.")
@click.option(
    "--on-conflict", multiple=True, metavar="TYPE=ACTION", help="Repeatable. The action is stop, skip or apply."
)
def run(
    subscription: Subscription, runner: str, spark_master: str | None, on_conflict: tuple[str, ...], **chosen: Any
) -> None:
    """Subscribe if new, copy the tables, then follow the publisher.

    \b
    Example:
      walbeam run --source postgresql://db1/shop --target postgresql://db2/shop --publication shop
    """
    options = RunOptions(on_conflict=parse_conflict_rules(on_conflict), **chosen)
    if spark_master and runner != "spark":
        raise click.UsageError("--spark-master needs --runner spark.")
    follow(subscription, options, runner, spark_master)


def follow(subscription: Subscription, options: RunOptions, runner: str, spark_master: str | None) -> None:
    def stop_with(handler: Any) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, handler)

    stop_with(lambda *_: sys.exit(0))
    from walbeam.pipelines.subscriber import Subscriber, open_engine

    with open_engine(runner, spark_master) as engine:
        subscriber = Subscriber(subscription, options, engine)
        # Setting an event takes a lock, which the interrupted thread may hold.
        stop_with(lambda *_: threading.Thread(target=subscriber.stop).start())
        subscriber.run()
