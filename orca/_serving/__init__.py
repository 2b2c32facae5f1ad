"""Predicts from a Bundle. It needs neither Spark nor Ray."""
