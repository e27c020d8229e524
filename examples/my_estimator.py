"""Your own advantages: python train.py algo.estimator=examples/my_estimator.py:above_median"""

from statistics import median


def above_median(group):
    """One task's episodes come in. For each, a number for each of its steps goes out."""
    middle = median(episode.total_reward for episode in group)
    return [[episode.total_reward - middle] * len(episode.steps) for episode in group]
