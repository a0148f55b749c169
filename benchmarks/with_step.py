"""`walbeam run` with a step that has every column decoded and one encoded again, yet leaves the rows equal."""

import os

import pyarrow as pa

import walbeam


def retype_first_column(changes: walbeam.Changes) -> pa.RecordBatch:
    rows = changes.rows
    return rows.set_column(0, rows.schema.names[0], rows.column(0).cast(pa.large_string()))


if __name__ == "__main__":
    source, target, publication, name = (
        os.environ[f"WALBEAM_{part}"] for part in ("SOURCE", "TARGET", "PUBLICATION", "NAME")
    )
    walbeam.Subscriber(walbeam.Subscription(source, target, (publication,), name), step=retype_first_column).run()
