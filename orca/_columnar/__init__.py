"""Arrow to arrays and back. Needs only pyarrow and NumPy."""
