"""`reflectgym rescore`."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from pathlib import Path

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.cli.building import with_absolute_paths
from reflectgym.cli.config import parse_arguments, read_flag, read_rewards
from reflectgym.cli.inputs import Inputs
from reflectgym.cli.saved import without
from reflectgym.cli.trust import check_trust, is_trusted, trust
from reflectgym.errors import InputError
from reflectgym.evaluation.episodes import episode_row, read_episodes
from reflectgym.evaluation.method_table import markdown_table
from reflectgym.evaluation.report import write_run_report
from reflectgym.evaluation.rescoring import rescored
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.evaluation.scores import score_episodes, step_limit_of
from reflectgym.rewards import Rubric


def run(arguments: Sequence[str]) -> None:
    paths, words = paths_and_settings(arguments)
    given = parse_arguments(words)
    out, agreed = given.pop("out", None), read_flag("trust", given.pop("trust", "false"))
    if len(paths) != 1 or not all(key.startswith("rewards.") for key in given):
        raise InputError("Write: reflectgym rescore RUN [rewards.NAME.weight=W ...] [out=DIR]")
    source = RunFolder.open(paths[0].resolve())
    if not (source.is_finished and (source.path / "episodes.jsonl").exists()):
        raise InputError(f"{source.path} has no finished evaluation of episodes to score again.")
    config, before = source.config(), source.results()
    check_trust(source, without({"rewards": config["rewards"]}, list(given)), agreed)
    rewards = read_rewards(given, config["rewards"])
    rubric = Rubric(rewards)
    episodes = [rescored(episode, rubric) for episode in read_episodes(source.path / "episodes.jsonl")]
    after = score_episodes(episodes, list(rubric.weights), step_limit_of(before["protocol"]))

    free = (path for n in count(1) if not (path := source.path / f"rescored-{n}").exists())
    settings = {"rewards": with_absolute_paths({name: asdict(reward) for name, reward in rewards.items()})}
    folder = RunFolder.create(
        Path(out).expanduser() if out else next(free),
        {**config, **settings, "out": out, "run": config["run"] or str(source.path)},
    )
    folder.write("episodes.jsonl", map(episode_row, episodes))
    protocol = {**before["protocol"], "reward_weights": rubric.weights, "rescored_from": str(source.path)}
    (inputs := Inputs.of(settings)).record(folder)
    others = {key: d for key, d in protocol.get("inputs", {}).items() if not key.startswith("rewards.")}
    protocol["inputs"] = others | inputs.protocol()
    if is_trusted(source):
        trust(folder)
    folder.write_results({**after, "cut_actions": before["cut_actions"], "protocol": protocol})
    write_run_report(folder)
    parts = [{**results["rewards"], "return": results["mean_return"]} for results in (before, after)]
    cells = [[name, *("" if p.get(name) is None else f"{p[name]:.4f}" for p in parts)] for name in parts[1]]
    print(markdown_table([["Mean part", "Before", "After"], *cells]))
    print(f"Results: {folder.path / 'results.json'}")
