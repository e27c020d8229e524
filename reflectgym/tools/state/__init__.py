"""Keeping the state of users' tools private to an episode."""
