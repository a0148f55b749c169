"""`walbeam run --until now`, with a step that has the first and the last column encoded again but leaves them equal."""

import argparse
import os

import pyarrow as pa

import walbeam


def retype_outer_columns(changes: walbeam.Changes) -> pa.RecordBatch:
    rows = changes.rows
    return changes.replace(**{rows.schema.names[n]: rows.column(n).cast(pa.large_string()) for n in (0, -1)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streaming", required=True)
    parser.add_argument("--no-copy-data", dest="copy_data", action="store_false")
    options = walbeam.RunOptions(until="now", **vars(parser.parse_args()))
    subscription = walbeam.Subscription(
        *(os.environ[f"WALBEAM_{part}"] for part in ("SOURCE", "TARGET", "PUBLICATION", "NAME"))
    )
    walbeam.Subscriber(subscription, options, step=retype_outer_columns).run()
