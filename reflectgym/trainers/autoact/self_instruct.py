"""Self-instruct: the meta-agent writes questions and answers like the brief's."""

import random
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import question_key
from reflectgym.episode import Task
from reflectgym.io.cache import stable_number
from reflectgym.io.files import append_json_lines, read_json_values
from reflectgym.policies.agents.brief import Brief
from reflectgym.policies.dialogue import Ask, ChatModel, few_shot, whole_replies
from reflectgym.progress import progress, warn
from reflectgym.storage.saves import ResumeFolder
from reflectgym.trainers.autoact.grounding import Grounding
from reflectgym.trainers.autoact.settings import AutoActSettings
from reflectgym.trainers.autoact.stages import NothingMade, StageCounts, describe_counts

SHOTS = 3
FORM = "Write Question: and the question, then on a new line Answer: and a short answer."
_PAIR = re.compile(r"(?is)question\**:[*\s]*(.+?)\s*\**answer\**:[* \t]*([^\n]*)")


@dataclass(frozen=True)
class Pair:
    """A question and its answer, as the meta-agent wrote them."""

    question: str
    answer: str
    passage: str | None = None  # that it was written from

    @property
    def text(self) -> str:
        """The pair in the form that the meta-agent is asked for."""
        return f"Question: {self.question}\nAnswer: {self.answer}"


def read_pairs(folder: Path) -> list[Pair]:
    """The pairs that a finished stage kept."""
    return [Pair(**row) for row in read_json_values(folder / "questions.jsonl")]


@dataclass
class SelfInstruct:
    """The stage that writes new questions, in rounds that each add to the pool of examples."""

    model: ChatModel
    env: ToolEnv
    brief: Brief
    settings: AutoActSettings
    grounding: Grounding | None
    earlier: Sequence[Pair]  # of earlier rounds
    held_out: Collection[str]  # keys of the questions to be evaluated on, which a model may know by heart
    seed: int

    def write(self, folder: Path, saves: ResumeFolder) -> StageCounts:
        """Fill `folder` with the kept and the rejected questions, and count them."""
        wanted, generator = self.settings.questions, random.Random(self.seed)
        pool = [*(Pair(example.question, example.answer) for example in self.brief.examples), *self.earlier]
        self._keys = {*self.held_out, *(question_key(self._task(pair)) for pair in pool)}
        if self.grounding:
            self.grounding.remember([pair.question for pair in pool])
        counts = Counter(generated=0, kept=0)
        with progress("Self-instruct", wanted) as advance:
            while counts["kept"] < wanted and (left := wanted * self.settings.tries - counts["generated"]):
                # Near the end a whole round would mostly be thrown away.
                size = min(self.settings.per_round, left, (wanted - counts["kept"]) * self.settings.tries)
                passages = [
                    self.grounding.passage(generator) if self.grounding else None for _ in range(size)
                ]
                asks = [self._ask(passage, pool, generator) for passage in passages]
                generate = partial(
                    whole_replies, self.model, asks, stable_number(self.seed, counts["generated"])
                )
                replies = saves.once(f"{folder.stem}-{counts['generated']}", generate)
                counts["generated"] += size
                for passage, (reply, whole) in zip(passages, replies, strict=True):
                    pair = _read_pair(reply, whole, passage)
                    fault = self._fault(pair) if pair else "malformed"
                    fault = fault or ("surplus" if counts["kept"] == wanted else None)
                    counts[fault or "kept"] += 1
                    if pair and not fault:
                        pool.append(pair)
                        append_json_lines(folder / "questions.jsonl", [asdict(pair)])
                        advance()
                    else:
                        append_json_lines(folder / "rejected.jsonl", [{"reason": fault, "reply": reply}])
        self._check(counts)
        return counts

    def _ask(self, passage: str | None, pool: Sequence[Pair], generator: random.Random) -> Ask:
        about = f"The task is {self.brief.name}. {self.brief.description}"
        if passage is None:
            shots = [("Write a new question.", p.text) for p in generator.sample(pool, min(SHOTS, len(pool)))]
            return Ask(few_shot(f"{about}\nEach question is on a new subject. {FORM}", shots, [shots[0][0]]))
        instruction = (
            f"{about}\nWrite one question that the passages answer. It must name its subject, "
            f"since its reader doesn't see them. Copy the answer from them. {FORM}"
        )
        shots = []
        for example in self.brief.examples[:SHOTS]:
            text, results = Pair(example.question, example.answer).text, [s.result for s in example.steps]
            if results:
                shots.append(("\n".join(["Passages:", *results]), text))
            else:
                instruction += f"\nFor example:\n{text}"
        return Ask(few_shot(instruction, shots, [f"Passages:\n{passage}"]))

    def _task(self, pair: Pair) -> Task:
        return self.env.pose("", pair.question, pair.answer)

    def _fault(self, pair: Pair) -> str | None:
        try:
            task = self._task(pair)
        except ValueError:
            return "malformed"
        if (key := question_key(task)) in self._keys:
            return "repeated"
        if self.grounding and (fault := self.grounding.fault(task, pair.question, pair.passage or "")):
            return fault
        self._keys.add(key)
        return None

    def _check(self, counts: StageCounts) -> None:
        if not counts["kept"]:
            raise NothingMade(
                f"Every question was dropped ({describe_counts(counts)}). Try a larger model= or "
                "algo.meta_agent=, clearer examples in policy.brief=, or a higher policy.max_action_tokens."
            )
        if counts["kept"] < self.settings.questions:
            warn(
                f"Self-instruct gave {counts['kept']} of {self.settings.questions} questions. See algo.tries."
            )


def _read_pair(reply: str, whole: bool, passage: str | None) -> Pair | None:
    match = _PAIR.search(reply)
    if match is None or not match[2].strip() or (not whole and match.end() == len(reply)):
        return None
    return Pair(match[1].strip(), match[2].strip().removesuffix("."), passage)
