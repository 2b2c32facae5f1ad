"""Estimators and metrics."""
