"""Runs the stages that need not stay on the driver as PySpark tasks."""
