"""`reflectgym config`: each setting that a command would use, with the layer that set it."""

from collections.abc import Sequence
from typing import Any

from reflectgym.experiment.evaluating import resolve_evaluation
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.training import resolve_training
from reflectgym.experiment.unread import refuse_unread

WIDEST_COLUMN = 56  # a longer setting pushes its own layer to the right, and not every other's


def run(arguments: Sequence[str]) -> None:
    command = arguments[0] if arguments and arguments[0] in ("train", "evaluate") else None
    given = parse_arguments(arguments[1:] if command else arguments)
    only_evaluates = given.keys() & {"run", "task"} or given.get("policy.name", "local") != "local"
    evaluates = command == "evaluate" if command else only_evaluates
    resolved = resolve_evaluation(given) if evaluates else resolve_training(given)
    refuse_unread(resolved.config, resolved.config.given)
    rows = [(f"{key}={_as_typed(value)}", layer) for key, value, layer in resolved.explained()]
    width = min(WIDEST_COLUMN, max(len(setting) for setting, _ in rows))
    for setting, layer in rows:
        print(f"{setting:{width}}  # {layer}")


def _as_typed(value: Any) -> str:
    """As it would be written on the command line, and on one line."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return str(value).replace("\n", "\\n")
