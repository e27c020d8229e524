"""Whether env=bfcl_multi_turn gives the official checker's verdict, on perturbed gold trajectories.

python benchmarks/bfcl_multi_turn.py [--trajectories 4000] [--data WHEEL]

Each trajectory is played through the environment, and given to the wheel's own checker as Python text.
That checker uses `eval`, and here it sees only what this script makes from the wheel's data.
"""

import argparse
import importlib
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from reflectgym import Call, Episode, Status, Task, write_action
from reflectgym.envs import make_env
from reflectgym.envs.bfcl_multi_turn.tasks import CATEGORIES
from reflectgym.envs.bfcl_multi_turn.wheel import BACKENDS, FILE

Turns = list[list[Call]]
MOST_CALL_STEPS = 20  # the official harness quits after one more


class Perturber:
    """Changes to one task's calls. Each public method is one kind, and changes `turns` in place."""

    def __init__(self, task: Task, others: list[Call], generator: random.Random) -> None:
        numbers = range(len(task.follow_ups) + 1)
        self.turns: Turns = [[need.call for need in task.at_turn(n).needs or ()] for n in numbers]
        self._others, self._random = others, generator

    def drop_a_call(self) -> None:
        turn, index = self._place()
        del turn[index]

    def repeat_a_call(self) -> None:
        turn, index = self._place()
        turn.insert(index, turn[index])

    def shuffle_a_turn(self) -> None:
        self._random.shuffle(self._place()[0])

    def call_a_turn_early(self) -> None:
        number = self._random.randrange(len(self.turns))
        if number and self.turns[number]:
            self.turns[number - 1].append(self.turns[number].pop(0))

    def call_a_turn_late(self) -> None:
        number = self._random.randrange(len(self.turns))
        if number and self.turns[number - 1]:
            self.turns[number].insert(0, self.turns[number - 1].pop())

    def act_while_something_is_missing(self) -> None:
        for turn, following in zip(self.turns, self.turns[1:], strict=False):
            if not turn:
                turn += following
                following[:] = self._random.choice([[], [Call("no_such_tool")], list(following)])

    def add_another_call(self) -> None:
        turn = self._random.choice(self.turns)
        turn.insert(self._random.randint(0, len(turn)), self._random.choice(self._others))

    def add_an_invalid_call(self) -> None:
        name = self._random.choice(["no_such_tool", self._random.choice(self._others).name])
        self._random.choice(self.turns).insert(0, Call(name, {"no_such_argument": 1}))

    def change_a_value(self) -> None:
        self._edit(lambda value: not value if isinstance(value, bool) else value + value)

    def change_a_type(self) -> None:
        self._edit(self._retyped)

    def drop_an_argument(self) -> None:
        turn, index = self._place()
        turn[index] = Call(turn[index].name, dict(list(turn[index].arguments.items())[:-1]))

    def stall_to_the_limit(self) -> None:
        turn = self._random.choice([self.turns[-1], self._random.choice(self.turns)])
        turn += [Call("no_such_tool")] * (MOST_CALL_STEPS + self._random.randint(0, 1) - len(turn))

    def _place(self) -> tuple[list[Call], int]:
        turn = self._random.choice([turn for turn in self.turns if turn] or [[Call("no_such_tool")]])
        return turn, self._random.randrange(len(turn))

    def _edit(self, change: Callable[[Any], Any]) -> None:
        turn, index = self._place()
        name, arguments = turn[index].name, turn[index].arguments
        if keys := [key for key, value in arguments.items() if not isinstance(value, dict | None)]:
            key = self._random.choice(keys)
            turn[index] = Call(name, {**arguments, key: change(arguments[key])})

    def _retyped(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return self._random.choice([str(value), int(value), float(value)])
        return self._random.choice([[value], None, 7])


KINDS = [name for name in vars(Perturber) if not name.startswith("_")]


def in_steps(calls: list[Call], generator: random.Random) -> list[list[Call]]:
    """A turn's calls, one or several to a step, and cut where the official harness would quit."""
    stalls = len(calls) in (MOST_CALL_STEPS, MOST_CALL_STEPS + 1)
    size = 1 if stalls else generator.choice([1, 1, 2, 8])
    return [calls[start : start + size] for start in range(0, len(calls), size)][: MOST_CALL_STEPS + 1]


def play(env: Any, task: Task, turns: list[list[list[Call]]], generator: random.Random) -> Episode:
    """Play the steps. A turn ends with an answer, or with plain text."""
    session = env.begin(task)
    for steps in turns:
        reply = generator.choice([write_action(answer="Done."), "Done."])
        for action in [*(write_action(calls=calls) for calls in steps), reply]:
            if not session.episode.stop:
                session.step(action)
    episode: Episode = session.episode
    return episode


class Official:
    """The wheel's checker, on the wheel's own rows and gold texts."""

    def __init__(self, wheel: Any) -> None:
        self._checker = importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker")
        self._executor = importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_utils")
        files = [f"BFCL_v4_multi_turn_{category}" for category in CATEGORIES]
        self._rows = {row["id"]: row for file in files for row in wheel.rows(file)}
        self._golds = {r["id"]: r["ground_truth"] for f in files for r in wheel.rows(f"possible_answer/{f}")}
        constants = importlib.import_module(f"{BACKENDS}.long_context")
        records = (constants.CREDIT_CARD_EXTENSION, constants.BOOKING_RECORD_EXTENSION)
        self._records = [(record, deepcopy(record)) for record in records]

    def verdict(self, task_id: str, turns: list[list[list[Call]]]) -> str:
        """`valid`, or the kind of failure."""
        if any(len(steps) > MOST_CALL_STEPS for steps in turns[:-1]):
            return "force_terminated"  # the runner's rule, before it asks the checker
        written = [[list(map(_python, calls)) for calls in steps] for steps in turns]
        with self._fresh():
            found = self._checker.multi_turn_checker(
                written, self._golds[task_id], self._rows[task_id], "", "m"
            )
        return "valid" if found["valid"] else found["error_type"].removeprefix("multi_turn:")

    def results(self, task_id: str, calls: list[Call]) -> list[str]:
        """What the official executor would have shown a model."""
        row = self._rows[task_id]
        setting = (row["initial_config"], row["involved_classes"], "m", task_id, "long_context" in task_id)
        with self._fresh():
            return list(self._executor.execute_multi_turn_func_call(list(map(_python, calls)), *setting)[0])

    @contextmanager
    def _fresh(self) -> Iterator[None]:
        """Its instances live on in globals, and its long-context records keep what a run did to them."""
        yield
        for name in [name for name in vars(self._executor) if name.endswith("_instance")]:
            delattr(self._executor, name)
        for record, first in self._records:
            record.update(deepcopy(first))


def _python(call: Call) -> str:
    return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"


def compare(count: int, data: str | None, seed: int) -> int:
    """Print the verdicts, and return the number of differences."""
    env: Any = make_env("bfcl_multi_turn", split="all", data=data, reflection="off")
    generator, verdicts, passing, tally = random.Random(seed), Counter[str](), Counter[str](), Counter[str]()
    tasks = generator.sample(env.tasks, len(env.tasks))
    gold_calls = [need.call for task in tasks for need in task.needs]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, FILE)).write_bytes(env.wheel.content)
        sys.path.insert(0, str(file))
        official = Official(env.wheel)
        for number in range(count):
            task = tasks[number % len(tasks)]
            specs = {name: tool.spec for name, tool in env.tool_pool(task).items()}
            others = [call for call in gold_calls if call.name in specs]
            others += [Call(name) for name, spec in specs.items() if not spec.parameters.get("required")] * 40
            perturber, kinds = Perturber(task, others, generator), list[str]()
            gold = _spelling(perturber.turns)
            while _spelling(perturber.turns) == gold or generator.random() < 0.2:
                before, kind = _spelling(perturber.turns), generator.choice(KINDS)
                getattr(perturber, kind)()
                kinds += [kind] * (_spelling(perturber.turns) != before)
            turns = [in_steps(calls, generator) for calls in perturber.turns]
            episode, verdict = play(env, task, turns, generator), official.verdict(task.id, turns)
            verdicts[verdict] += 1
            tally.update(set(kinds))
            passing.update(set(kinds) if verdict == "valid" else ())
            if episode.metrics["success"] != (verdict == "valid"):
                tally["other verdicts"] += 1
                print(f"{task.id}, after {kinds}: officially {verdict}, here {episode.metrics['success']}")
            texts = official.results(task.id, [result.call for result in episode.results])
            for result, text in zip(episode.results, texts, strict=True):
                if result.status in (Status.OK, Status.FAILED):
                    tally["results"] += 1
                    if result.text != text:
                        tally["other results"] += 1
                        print(f"{task.id}, {_python(result.call)}: {text[:200]}, here {result.text[:200]}")
    print(f"Official verdicts: {dict(verdicts.most_common())}")
    for kind in KINDS:
        print(f"  {kind}: {passing[kind]} of {tally[kind]} pass")
    print(f"{count - tally['other verdicts']} of {count} verdicts are equal.")
    print(f"{tally['results'] - tally['other results']} of {tally['results']} results are equal.")
    return tally["other verdicts"] + tally["other results"]


def _spelling(turns: Turns) -> str:
    return repr(turns)  # as values, 1 and 1.0 would be equal


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trajectories", type=int, default=4000)
    parser.add_argument("--data", help="by default, found as for env.data")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    sys.exit(bool(compare(given.trajectories, given.data, given.seed)))
