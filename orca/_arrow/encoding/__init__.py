"""Raw columns as a model's inputs, and labels as classes. It needs only pyarrow and NumPy."""
