"""Copying the rows that a table has already."""
