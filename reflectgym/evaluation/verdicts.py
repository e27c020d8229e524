"""How well a policy judges its results, beyond what a step's position gives away."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from reflectgym.envs.loop.measures import judged_verdicts
from reflectgym.episode import Due, Episode
from reflectgym.evaluation.statistics import balanced_accuracy, summed_by_cluster
from reflectgym.storage.results import Recall, Summary

VERDICT_ACCURACY = "verdict_balanced_accuracy"


def add_verdict_scores(summary: Summary, episodes: Sequence[Episode]) -> None:
    """Add the verdicts' counts, and their accuracy if any position has more than one true verdict."""
    verdicts = [
        (row, (episode.steps[index].due == Due.REVIEW, index, truth), said)
        for row, episode in enumerate(episodes)
        for index, truth, said in judged_verdicts(episode)
    ]
    if not verdicts:
        return
    cells = sorted({cell for _, cell, _ in verdicts})
    columns = {cell: column for column, cell in enumerate(cells)}
    judged, right = np.zeros((2, len(episodes), len(cells)), int)
    for row, cell, said in verdicts:
        judged[row, columns[cell]], right[row, columns[cell]] = 1, said

    positions = [f"{'review' if is_review else 'step'} {index + 1}" for is_review, index, _ in cells]
    table: dict[str, dict[str, Recall]] = defaultdict(dict)
    for position, (*_, truth), count, hits in zip(positions, cells, judged.sum(0), right.sum(0), strict=True):
        table[position][truth] = {"n": int(count), "recall": float(hits / count)}
    summary["verdicts_judged"] = dict(sorted(Counter(truth for _, (*_, truth), _ in verdicts).items()))
    summary["verdicts_by_position"] = dict(table)
    clusters = [episode.task.cluster for episode in episodes]
    if found := balanced_accuracy(
        summed_by_cluster(judged, clusters), summed_by_cluster(right, clusters), positions
    ):
        summary["metrics"][VERDICT_ACCURACY] = found.value
        summary["intervals"][VERDICT_ACCURACY] = list(found.interval)
        summary["counts"][VERDICT_ACCURACY] = found.episodes
        summary["verdict_chance"] = found.chance
