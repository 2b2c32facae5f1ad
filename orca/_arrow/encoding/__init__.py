"""Encodes raw columns as model inputs, and labels as classes. It needs only pyarrow and NumPy."""
