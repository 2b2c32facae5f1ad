"""Runs prediction and writes exports. It needs neither Spark nor Ray."""
