"""Collectives, and the exchange of gradients among ranks."""
