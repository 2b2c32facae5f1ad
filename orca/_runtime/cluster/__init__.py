"""Starts, adopts and stops Spark and Ray, and gets code onto their machines."""
