"""RL on episodes, through TRL."""
