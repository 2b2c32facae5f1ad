"""The Recommender: its rows, its network and its ranking."""
