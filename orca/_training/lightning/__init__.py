"""Translates a LightningModule onto the one loop. It never imports Lightning itself."""
