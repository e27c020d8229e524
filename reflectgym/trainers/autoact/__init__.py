"""AutoAct: from a brief to a team of role adapters, through self-made questions and trajectories."""
