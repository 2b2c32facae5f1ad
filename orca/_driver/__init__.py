"""Runs a call from the user's process: its state, recovery, files and display."""
