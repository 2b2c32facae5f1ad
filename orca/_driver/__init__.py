"""The code that runs in the user's process: an estimator's state, recovery, files and display."""
