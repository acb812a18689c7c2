"""Saving and loading: graphs, training runs, and weights by name."""
