"""Programs that the tests run, each as ``python -m tests.deployment.jobs.NAME``."""
