"""One built model, and its state."""
