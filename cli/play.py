"""`reflectgym play`: step an environment by hand, and see each reward."""

import sys
from collections.abc import Sequence
from pathlib import Path

from reflectgym.cli.building import build_env
from reflectgym.cli.config import load_config, parse_arguments
from reflectgym.cli.jobs import refuse_unread
from reflectgym.cli.saved import saved_settings
from reflectgym.envs import ToolEnv
from reflectgym.episode import Due
from reflectgym.evaluation.run_folder import RunFolder
from reflectgym.policies import OraclePolicy

HELP = "Type an action. It is sent at a call, an answer or an empty line. /oracle plays a step; /quit leaves."


def run(arguments: Sequence[str]) -> None:
    given = {"profile": "cpu", **parse_arguments(arguments)}
    saved = saved_settings(RunFolder.open(Path(given["run"]).expanduser()), given) if "run" in given else {}
    # A player has no model, and so has the limits of a scripted policy, unless a model or a run is named.
    config = load_config({"policy.name": "oracle", **given}, saved)
    refuse_unread("playing by hand", config, given)
    env = build_env(config, config.eval.split)
    env.reset(seed=config.seed, options={"task_id": config.task_id})
    game = env.begin(env.episode.task)
    print(f"{HELP}\n\n{game.episode.prompt}")
    while not game.episode.stop and (action := _read_action(game)) is not None:
        observation, reward, _, _, info = game.step(action)
        parts = ", ".join(f"{name} {value:+.3f}" for name, value in info["rewards"].items())
        print(f"\n{observation}\nreward {reward:+.3f} ({parts})")
    episode = game.episode
    if episode.stop:
        metrics = ", ".join(f"{name} {value:.2f}" for name, value in episode.metrics.items())
        print(f"\nStopped: {episode.stop}. Return {episode.total_reward:.3f}. {metrics}")
        print(f"Task {episode.task.id}. Gold answer: {game.gold_answer(episode.task)}")


def _read_action(game: ToolEnv) -> str | None:
    endings = ("</reflect>",) if game.due == Due.REVIEW else ("</tool_call>", "</answer>")
    lines: list[str] = []
    while True:
        try:
            line = input(("… " if lines else "> ") if sys.stdin.isatty() else "").strip()
        except EOFError:
            return "\n".join(lines) or None
        if line == "/quit":
            return None
        if line == "/oracle":
            print(action := OraclePolicy().act(game))
            return action
        if line:
            lines.append(line)
        if lines and (not line or line.endswith(endings)):
            return "\n".join(lines)
