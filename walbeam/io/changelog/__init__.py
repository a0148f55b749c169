"""The change log: every committed change, as Parquet."""
