"""Scoring a run's saved episodes under other rewards, into a new run folder."""

from dataclasses import asdict
from itertools import count
from pathlib import Path

from reflectgym.errors import InputError
from reflectgym.evaluation.episodes import episode_row, read_episodes
from reflectgym.evaluation.rescoring import rescored_all
from reflectgym.evaluation.results import Origin, with_origin
from reflectgym.evaluation.scores import score_episodes, step_limit_of
from reflectgym.experiment.config import with_absolute_paths
from reflectgym.experiment.inputs import Inputs
from reflectgym.experiment.keys import Given
from reflectgym.experiment.layers import read_rewards
from reflectgym.experiment.lifecycle import finish_run
from reflectgym.experiment.saved import without
from reflectgym.experiment.trust import check_trust, is_trusted, trust
from reflectgym.rewards import Rubric
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.storage.run_folder import RunFolder


def rescore(source: RunFolder, given: Given, out: str | None, agreed: bool) -> RunFolder:
    """`given` holds the changes to the rewards. `agreed` lets someone else's rewards run."""
    if not (source.is_finished and (source.path / "episodes.jsonl").exists()):
        raise InputError(f"{source.path} has no finished evaluation of episodes to score again.")
    config, before = source.config(), source.results()
    check_trust(source, without({"rewards": config["rewards"]}, list(given)), agreed)
    rewards = read_rewards(given, config["rewards"])
    rubric, protocol = Rubric(rewards, config["env"]["reflection"]), before["protocol"]
    episodes = rescored_all(read_episodes(source.path / "episodes.jsonl"), rubric)
    scores = score_episodes(episodes, list(rubric.weights), step_limit_of(protocol))

    free = (path for n in count(1) if not (path := source.path / f"rescored-{n}").exists())
    settings = {"rewards": with_absolute_paths({name: asdict(reward) for name, reward in rewards.items()})}
    evaluated = config["command"] != "train" and config["run"]
    folder = RunFolder.create(
        Path(out).expanduser() if out else next(free),
        {**config, **settings, "out": out, "run": evaluated or str(source.path)},
    )
    folder.write("episodes.jsonl", map(episode_row, episodes))
    Inputs.of(settings).record(folder)
    if is_trusted(source):
        trust(folder)
    kept = {key: one for key, one in protocol.get("inputs", {}).items() if not key.startswith("rewards.")}
    origin = Origin(
        kept | Inputs.digests_of(folder),
        reward_weights=rubric.weights,
        rewards_version=REWARDS_VERSION,
        rescored_from=str(source.path),
    )
    results = {**scores, "cut_actions": before["cut_actions"], "protocol": protocol}
    return finish_run(folder, with_origin(results, origin))
