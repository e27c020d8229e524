"""Deciding whether an answer is the gold one."""
