"""The code that runs on each rank: the training loop and step, validation and snapshots."""
