"""Rows as Arrow columns, for a user's step and the change log."""
