"""Replicates the publisher's schema `public` into the target's schema `archive`, and `orders` under another name.

python examples/map_schema.py SOURCE TARGET PUBLICATION [now]
"""

import sys

import walbeam

TABLE_MAP = {"public": "archive", "public.orders": "archive.shop_orders"}


def main(source: str, target: str, publication: str, until: str | None = None) -> None:
    subscription = walbeam.Subscription(source, target, (publication,), name="archive")
    walbeam.Subscriber(subscription, walbeam.RunOptions(until=until), table_map=TABLE_MAP).run()


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (walbeam.WalbeamError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "Interrupted.")
