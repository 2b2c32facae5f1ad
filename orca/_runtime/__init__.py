"""The infrastructure that orca runs on: Spark, Ray, files and logs."""
