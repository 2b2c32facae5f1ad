"""The sources for DataFrames and SparkXShards, and the code that runs in Spark's tasks."""
