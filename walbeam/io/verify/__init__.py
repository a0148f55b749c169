"""Comparing the rows of both sides."""
