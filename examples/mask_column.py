"""Replicates with every column named `email` replaced by a keyed hash. No address reaches the target.

MASK_KEY=secret python examples/mask_column.py SOURCE TARGET PUBLICATION [now]
"""

import hmac
import os
import sys

import pyarrow as pa

import walbeam

KEY = os.environ.get("MASK_KEY", "").encode()


def pseudonym(address: str | None) -> str | None:
    """Equal addresses stay equal and others differ, so the column can still be a key."""
    return None if address is None else hmac.digest(KEY, address.encode(), "sha256")[:16].hex()


def mask_email(changes: walbeam.Changes) -> pa.RecordBatch:
    if "email" not in changes.rows.schema.names:
        return changes.rows
    return changes.replace(email=[pseudonym(address) for address in changes.rows["email"].to_pylist()])


def main(source: str, target: str, publication: str, until: str | None = None) -> None:
    subscription = walbeam.Subscription(source, target, (publication,), name="masked")
    walbeam.Subscriber(subscription, walbeam.RunOptions(until=until), step=mask_email).run()


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5) or not KEY:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (walbeam.WalbeamError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "Interrupted.")
