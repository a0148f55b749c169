"""Wires the transforms into pipelines, and runs them for the life of a subscription."""
