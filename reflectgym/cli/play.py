"""`reflectgym play`: step an environment by hand, and see each reward."""

import sys
from collections.abc import Sequence
from pathlib import Path

from reflectgym.envs import ToolEnv
from reflectgym.episode import Due
from reflectgym.experiment.builders import build_env
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.experiment.saved import saved_settings
from reflectgym.experiment.unread import Job, refuse_unread
from reflectgym.policies import OraclePolicy
from reflectgym.storage.run_folder import RunFolder

HELP = "Type an action. It is sent at a call, an answer or an empty line. /oracle plays a step; /quit leaves."


def run(arguments: Sequence[str]) -> None:
    """Play one episode, with actions read from standard input."""
    given = {"profile": "cpu", **parse_arguments(arguments)}
    saved = saved_settings(RunFolder.open(Path(given["run"]).expanduser()), given) if "run" in given else {}
    # A player has no model, and so has the limits of a scripted policy, unless a model or a run is named.
    config = load_config({"policy.name": "oracle", **given}, saved, "evaluate")
    refuse_unread(config, given, Job.PLAYING)
    env = build_env(config, config.eval.split)
    env.reset(seed=config.seed, options={"task_id": config.task_id})
    session = env.begin(env.episode.task)
    print(f"{HELP}\n\n{session.episode.prompt}")
    while not session.episode.stop and (action := _read_action(session)) is not None:
        observation, reward, _, _, info = session.step(action)
        parts = ", ".join(f"{name} {value:+.3f}" for name, value in info["rewards"].items())
        print(f"\n{observation}\nreward {reward:+.3f} ({parts})")
    episode = session.episode
    if episode.stop:
        metrics = ", ".join(f"{name} {value:.2f}" for name, value in episode.metrics.items())
        print(f"\nStopped: {episode.stop}. Return {episode.total_reward:.3f}. {metrics}")
        print(f"Task {episode.task.id}. Gold answer: {session.gold_answer(episode.task)}")


def _read_action(session: ToolEnv) -> str | None:
    endings = ("</reflect>",) if session.due == Due.REVIEW else ("</tool_call>", "</answer>")
    lines: list[str] = []
    while True:
        try:
            line = input(("… " if lines else "> ") if sys.stdin.isatty() else "").strip()
        except EOFError:
            return "\n".join(lines) or None
        if line == "/quit":
            return None
        if line == "/oracle":
            print(action := OraclePolicy().act(session))
            return action
        if line:
            lines.append(line)
        if lines and (not line or line.endswith(endings)):
            return "\n".join(lines)
