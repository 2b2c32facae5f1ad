"""Launches the ranks, and gives them their jobs."""
