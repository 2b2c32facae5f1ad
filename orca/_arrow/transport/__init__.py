"""Carries Arrow rows from Spark's tasks to the workers, and holds them there."""
