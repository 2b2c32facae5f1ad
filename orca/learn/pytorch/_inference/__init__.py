"""Arrow rows in, batches and predictions out; in workers and in Spark's tasks."""
