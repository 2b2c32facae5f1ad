"""Turns Arrow rows into a model's tensors, batch by batch."""
