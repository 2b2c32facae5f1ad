"""What a rank does with its batches: the loop, a step, validation and hooks."""
