"""Launches workers, and watches them."""
