"""Workers inside Spark's own tasks, without Ray."""
