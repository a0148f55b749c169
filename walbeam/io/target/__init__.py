"""Applying changes on the target."""
