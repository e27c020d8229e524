"""`groups.jsonl`: a bounded sample of RL's groups, with each step's rewards and advantages."""

from typing import Any

from torch import Tensor

from reflectgym.io.files import recover_json_lines
from reflectgym.policies import Rollout
from reflectgym.storage.run_folder import GROUPS, RunFolder
from reflectgym.trainers.rl.batches import Drawn

MOST_EPISODES = 16
MOST_CHARS = 1000


class SavedGroups:
    """Keeps a group of evenly spaced steps. Whenever there are too many, every other one goes."""

    def __init__(self, run: RunFolder, most: int, steps_done: int) -> None:
        self._run, self._most = run, most
        self._rows = [row for row in recover_json_lines(run.path / GROUPS) if row["step"] <= steps_done]

    def offer(self, step: int, drawn: Drawn) -> None:
        """Keep the step's first group that has any advantage, or else its first."""
        spacing = 1 << ((step - 1) // max(1, self._most)).bit_length()
        if not (self._most and drawn.batch) or (step - 1) % spacing:
            return
        batch, sizes = drawn.batch, list(map(len, drawn.batch.groups))
        parts = (
            one.cpu().split(sizes) for one in (drawn.advantages, batch.turns.masked_fill(batch.mask == 0, -1))
        )
        group, advantages, turns = max(
            zip(batch.groups, *parts, strict=True), key=lambda one: bool(one[1].any())
        )
        task = group[0].episode.task
        episodes = list(map(_episode, group[:MOST_EPISODES], advantages, turns))
        row = {"step": step, "task_id": task.id, "question": _cut(task.question), "gold": task.answers[:5]}
        self._rows = [
            *(one for one in self._rows if (one["step"] - 1) % spacing == 0),
            {**row, "episodes": episodes},
        ]
        self._run.write(GROUPS, self._rows)


def _episode(rollout: Rollout, advantages: Tensor, turns: Tensor) -> dict[str, Any]:
    steps = []
    for index, step in enumerate(rollout.episode.steps):
        own = advantages[turns == index].tolist() or [0.0]
        steps.append(
            {
                "action": _cut(step.action.text),
                "observation": _cut(step.observation),
                "rewards": step.rewards,
                "advantage": round(sum(own) / len(own), 6),
                "advantage_range": [round(min(own), 6), round(max(own), 6)],
            }
        )
    episode = rollout.episode
    return {
        "return": episode.total_reward,
        "success": episode.metrics["success"],
        "shared_steps": rollout.shared_steps,
        "steps": steps,
    }


def _cut(text: str) -> str:
    return text if len(text) <= MOST_CHARS else f"{text[: MOST_CHARS - 1]}…"
