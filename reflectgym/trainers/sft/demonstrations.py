"""Episodes for the warm start. Each argument comes from earlier text, so a policy can imitate them."""

import random
import re
from dataclasses import dataclass, field

from reflectgym.actions import Call
from reflectgym.envs import ToolEnv
from reflectgym.envs.loop.demonstrator import Demonstrator, seen_text
from reflectgym.envs.loop.labels import Label, label_of
from reflectgym.episode import Due, Episode, Status, Stop, Task
from reflectgym.inference.chat import ChatFormat
from reflectgym.io.cache import stable_number
from reflectgym.trainers.sft.examples import Example, example

WRONG_TOOL_SHARE = 0.1  # of the noise


@dataclass
class Demonstration:
    """An episode to imitate."""

    episode: Episode
    mistakes: dict[int, Label] = field(default_factory=dict)
    """By a step's index, what is learned in the place of that step: a slip, a miss or a blind guess."""

    def example(self, chat: ChatFormat) -> Example:
        """The token sequences to train on."""
        labels = [self.mistakes.get(i, Label(step.action.text)) for i, step in enumerate(self.episode.steps)]
        return example(chat, [segment.context for segment in chat.segments(self.episode)], labels)


def demonstrations(
    env: ToolEnv, count: int, seed: int, mistakes: float, noise: float, misses: float = 0.0
) -> list[Demonstration]:
    """Up to `count` demonstrations, each of another task. Tasks with no imitable path are passed over.

    A share `mistakes` hold a slip and its repair. With the chance `misses`, a step makes one of the
    environment's likely misses. With `noise`, the demonstrator also goes wrong without noticing, and that
    is imitated: it leaves RL something to correct. After each result it answers too early with that chance,
    and now and then it calls the wrong tool.
    """
    tasks = [task for task in map(env.for_teaching, env.tasks) if env.can_demonstrate(task)]
    random.Random(stable_number(seed, "demonstrations")).shuffle(tasks)
    made: list[Demonstration] = []
    for task in tasks:
        if len(made) == count:
            break
        generator = random.Random(stable_number(seed, task.id))
        with env.rubric.deferred():  # no return is read here
            demonstration = _demonstrate(env, task, generator, generator.random() < mistakes, noise, misses)
        made += [demonstration] if demonstration else []
    return made


def _demonstrate(
    env: ToolEnv, task: Task, generator: random.Random, slips: bool, noise: float, misses: float
) -> Demonstration | None:
    env = env.begin(task)
    episode, shown, demonstrator = env.episode, Demonstration(env.episode), Demonstrator(env)
    slip_at = generator.randrange(max(1, len(task.needs or ()))) if slips and not env.single_turn else None
    astray = strayed = False
    while not episode.stop:
        if env.due == Due.REVIEW:
            review, answered = demonstrator.review(), shown.mistakes.get(len(episode.steps) - 1)
            if answered and answered.known is not None:  # nothing that was read supports that answer
                shown.mistakes[len(episode.steps)] = Label(review, 0)
            env.step(review)
            continue
        calls = demonstrator.imitable_calls()
        if calls is None or not (calls or episode.steps or demonstrator.is_complete()):
            return None
        if not calls or (env.patience and demonstrator.must_stop()):
            action = (label := label_of(env)).text
            if label.known is not None:
                shown.mistakes[len(episode.steps)] = label
        elif astray or (episode.results and generator.random() < noise):
            action, astray, strayed = demonstrator.action(answer=_last_name(env)), False, True
        elif generator.random() < noise * WRONG_TOOL_SHARE:
            action, astray = demonstrator.action([_other_tool(env, calls[0], generator)]), True
            strayed = True
        elif slip_at is not None and len(episode.met) >= slip_at:
            shown.mistakes[len(episode.steps)] = Label(demonstrator.action(calls))
            action, slip_at = _slip(demonstrator, calls[0], generator), None
        elif misses and (likely := env.likely_misses(seen_text(episode))) and generator.random() < misses:
            shown.mistakes[len(episode.steps)] = Label(demonstrator.action(calls))
            action = demonstrator.action([generator.choice(likely)])
        else:
            action = demonstrator.action(calls)
        env.step(action)
    # A slip that changed a task's state, or a faulty label, can leave a demonstration wrong by accident.
    return shown if episode.stop == Stop.ANSWERED and (strayed or episode.metrics["success"]) else None


def _slip(demonstrator: Demonstrator, call: Call, generator: random.Random) -> str:
    """A wrong action in the place of `call`, which the next one repairs."""
    env = demonstrator.env
    wrong_calls = [Call(f"get_{call.name}", call.arguments), _other_tool(env, call, generator)]
    wrong_calls += [Call(call.name, {"input": value}) for value in list(call.arguments.values())[:1]]
    is_reviewed = env.settings.reflection in ("final", "both") and not env.episode.asked.follow_ups
    if is_reviewed and not env.episode.answered and generator.random() < 0.5:
        return demonstrator.action(answer=_last_name(env))
    return demonstrator.action([generator.choice(wrong_calls)])


def _other_tool(env: ToolEnv, call: Call, generator: random.Random) -> Call:
    """The same values passed to another candidate, preferably one that takes the same arguments."""
    avoided = {call.name, *(other.name for other in env.alternatives(call))}
    specs = [tool.spec for name, tool in env.toolbox.candidates.items() if name not in avoided]
    alike = [spec for spec in specs if set(spec.parameters.get("required", ())) == set(call.arguments)]
    if not specs:
        return Call(f"get_{call.name}", call.arguments)
    spec = generator.choice(alike or specs)
    names = call.arguments if alike else spec.parameters.get("required", ())
    return Call(spec.name, dict(zip(names, call.arguments.values(), strict=False)))


def _last_name(env: ToolEnv) -> str:
    """A hasty answer: the last word of the last result."""
    texts = [env.episode.asked.question, *(r.text for r in env.episode.turn_results if r.status == Status.OK)]
    return (re.findall(r"\w+", texts[-1]) or ["none"])[-1]
