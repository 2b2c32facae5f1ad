"""Builds one copy of the user's model, called a replica, and handles its loss and its state."""
