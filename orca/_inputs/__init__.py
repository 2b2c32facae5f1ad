"""The Schema, and Arrow rows as a model's tensors."""
