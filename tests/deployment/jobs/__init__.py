"""Programs that the tests run, as ``python -m tests.deployment.jobs.NAME`` or from their text."""
