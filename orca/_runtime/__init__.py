"""Spark, Ray, files and logs: what orca runs on."""
