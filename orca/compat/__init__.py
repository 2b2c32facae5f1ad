"""The trainers of RaySGD, Analytics Zoo and Galileo, as translations onto orca's engine."""
