"""Run folders with chosen scores, made with no model."""

from dataclasses import replace

from reflectgym.actions import Action
from reflectgym.episode import Episode, Step, Stop, Task
from reflectgym.evaluation.episodes import episode_row
from reflectgym.evaluation.scores import score_episodes
from reflectgym.storage.run_folder import RunFolder


def scoring(scores):
    return [
        Episode(
            Task(f"t{index}", f"Question {index}?", ("yes",)),
            steps=[
                Step(Action("", answer="no"), grade={"success": score or 0}, rewards={"answer": score or 0})
            ],
            stop=Stop.ANSWERED,
            metrics={"success": score or 0},
            error="It broke." if score is None else None,
        )
        for index, score in enumerate(scores)
    ]


def write_run(path, episodes, algo="grpo", seed=0, warm=None, settings=(), log=(), **protocol):
    """`episodes` may be scores, where None is a failed episode."""
    episodes = episodes if isinstance(episodes[0], Episode) else scoring(episodes)
    config = {
        "algo": {"name": algo, "loss": algo},
        "seed": seed,
        "out": str(path),
        "run": None,
        **dict(settings),
    }
    run = RunFolder.create(path, config)
    run.write("episodes.jsonl", map(episode_row, episodes))
    run.write("metrics.jsonl", log)
    if warm:
        run.write("episodes_warm_start.jsonl", map(episode_row, scoring(warm)))
    training = {"algo": algo, "seed": seed, "rl_episodes": protocol.pop("rl_episodes", 64)}
    training["rl_tokens"] = protocol.pop("rl_tokens", 0)
    training["given"] = protocol.pop("given", [])
    if "inputs" in protocol:
        training["inputs"] = protocol["inputs"]
    protocol = {"env": "toolworld", "split": "test", "metric": "success", "training": training, **protocol}
    run.write_results({**score_episodes(episodes, ["answer"]), "protocol": protocol})
    return run


def rl_lines(successes, per_step=8):
    start = {"phase": "eval", "step": 1, "seconds": 100}
    return [start] + [
        {"phase": "rl", "step": step, "seconds": 100 + step, "episodes": step * per_step}
        | {"sampled_tokens": 50 * step, "success": value, "return": value, "entropy": 1 / step}
        for step, value in enumerate(successes, 1)
    ]


def renamed(episode, task_id):
    return replace(episode, task=replace(episode.task, id=task_id))
