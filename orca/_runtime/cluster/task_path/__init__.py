"""A folder that local mode puts on the path of Spark's Python workers, which may lack orca."""
