"""BigDL's names for the keys of a search space that orca reads itself."""

LR_NAME = "lr"
BATCH_SIZE_NAME = "batch_size"
