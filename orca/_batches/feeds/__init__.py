"""Holds a rank's rows, and cuts them into steps."""
