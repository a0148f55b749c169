from __future__ import annotations

import json

import click

from walbeam.cli.common import with_subscription
from walbeam.options import Subscription


@click.command()
@with_subscription(needs_source=False)
@click.option("--json", "as_json", is_flag=True)
def status(subscription: Subscription, as_json: bool) -> None:
    """Show how far the subscription is."""
    from walbeam.io.slots import find_slot
    from walbeam.pipelines.admin import open_publisher, open_store
    from walbeam.protocol.lsn import format_lsn

    with open_store(subscription) as store, open_publisher(subscription, store.subscription()) as source:
        slot = find_slot(source, subscription.name)
        names = ("writer", "file", "start", "stop", "commit", "abort")
        facts = {
            "applied_lsn": format_lsn(store.position()),
            "confirmed_lsn": format_lsn(slot.confirmed_lsn) if slot and slot.confirmed_lsn else None,
            "tables": {row.label: row.state for row in store.tables() if row.published},
            "stats": {f"nstream_{name}": 0 for name in names} | store.counters(),
        }
    click.echo(json.dumps(facts))
