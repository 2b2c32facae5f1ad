"""Runs a LightningModule in orca's training loop. Importing this does not import Lightning."""
