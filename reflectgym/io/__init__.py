"""Reading users' files, writing ours, and the cache."""
