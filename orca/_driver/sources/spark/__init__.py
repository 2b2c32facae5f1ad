"""DataFrames and SparkXShards, and what runs in Spark's tasks."""
