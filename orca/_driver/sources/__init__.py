"""Delivers the user's data to the workers."""
