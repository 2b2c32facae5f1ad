"""What runs on a rank. It needs neither Ray nor Spark."""
