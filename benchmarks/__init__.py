"""Runs walbeam beside PostgreSQL's own subscriber. See `python -m benchmarks --help`."""
