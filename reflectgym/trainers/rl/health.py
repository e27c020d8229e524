"""Warnings of the ways in which RL goes wrong, from its logged metrics. Each is given once."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

History = Sequence[Mapping[str, float]]

STEPS_WITHOUT_A_CALL = 3
WINDOW = 5  # how many steps are averaged
FEWEST_EPISODES = 200  # with fewer episodes in a window, success is too noisy to judge
MOSTLY_FLAT = 0.75  # the share of groups with no variance above which to warn
LEAST_PEAK = 0.2  # the task's metric must have reached this for a fall to count as a collapse
PROCESS_GAIN = 0.1  # the relative rise in process reward that is suspect if the task's metric is flat


class Health:
    """Watches the metrics of RL's steps. `metric` names the task's main metric."""

    def __init__(self, steps: int, episodes_per_step: int, metric: str) -> None:
        self.history: list[Mapping[str, float]] = []
        self.metric = metric
        self._patience = min(STEPS_WITHOUT_A_CALL, steps)
        self._window = max(WINDOW, -(-FEWEST_EPISODES // episodes_per_step))
        self._checks: list[Callable[[], str | None]] = [
            self._no_calls,
            self._flat,
            self._reward_hacking,
            self._collapse,
        ]

    def warnings(self, metrics: Mapping[str, float]) -> list[str]:
        """Record one step's metrics, and return the warnings that have not been given before."""
        self.history.append(metrics)
        found = {check: message for check in self._checks if (message := check())}
        self._checks = [check for check in self._checks if check not in found]
        return list(found.values())

    def _no_calls(self) -> str | None:
        recent = self.history[-self._patience :]
        if len(recent) < self._patience or any(step["tool_call_rate"] for step in recent):
            return None
        return (
            "The policy makes no tool calls, so RL can't reward any. "
            "Raise warmup.episodes, or try another model."
        )

    def _flat(self) -> str | None:
        recent = self.history[-WINDOW:]
        if len(recent) < WINDOW or (share := _mean(recent, "zero_advantage_groups")) <= MOSTLY_FLAT:
            return None
        cause = "too easy" if _mean(recent, self.metric) > 0.5 else "too hard"
        return (
            f"{share:.0%} of the last {WINDOW} steps' groups have no variance, and teach nothing. The tasks "
            f"may be {cause}. Try other tasks, a larger train.group_size or train.temperature, or algo=dapo."
        )

    def _reward_hacking(self) -> str | None:
        if len(self.history) < 2 * self._window:
            return None
        first, last = self.history[: self._window], self.history[-self._window :]
        before, after = (_mean(steps, "return") - _mean(steps, "reward/answer") for steps in (first, last))
        if after - before <= abs(before) * PROCESS_GAIN or _mean(last, self.metric) > _mean(
            first, self.metric
        ):
            return None
        return (
            f"The process reward rose from {before:.2f} to {after:.2f}, and {self.metric} did not rise. The "
            "policy may be gaming it. Read some episodes; rewards.NAME.binary=true takes partial credit away."
        )

    def _collapse(self) -> str | None:
        ends = range(self._window, len(self.history) + 1)
        means = [_mean(self.history[end - self._window : end], self.metric) for end in ends]
        if not means or max(means) < LEAST_PEAK or means[-1] > max(means) / 2:
            return None
        return (
            f"Training has collapsed: {self.metric} fell from {max(means):.2f} to {means[-1]:.2f}. Lower "
            "train.learning_rate, or set algo.beta. See train.save_every for keeping the best step."
        )


def _mean(history: History, name: str) -> float:
    return fmean(step.get(name, 0) for step in history)
