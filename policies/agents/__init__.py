"""Methods that prompt a model: AutoAct's team, and the baselines."""
