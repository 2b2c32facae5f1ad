"""Columns, their encoding and their transport. It needs only pyarrow and NumPy."""
