"""The trainer APIs of RaySGD, Analytics Zoo and Galileo, implemented on orca's engine."""
