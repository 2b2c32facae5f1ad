"""Keeps the ranks equal."""
