"""Self-instruct: the meta-agent writes questions and answers like the brief's."""

import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from reflectgym.actions import without_thought
from reflectgym.envs import ToolEnv
from reflectgym.envs.data.env import question_key
from reflectgym.episode import Task
from reflectgym.io.cache import stable_number
from reflectgym.io.files import append_json_lines
from reflectgym.policies.agents.brief import Brief
from reflectgym.policies.dialogue import Ask, ChatModel, Dialogue, Rejected, few_shot, whole_replies
from reflectgym.progress import progress, warn
from reflectgym.storage.saves import ResumeFolder
from reflectgym.trainers.autoact.composition import WRITERS, Writing
from reflectgym.trainers.autoact.grounding import Grounding, NoPages
from reflectgym.trainers.autoact.questions import FILE, SINGLE, Dropped, Pair, read_pair
from reflectgym.trainers.autoact.settings import AutoActSettings
from reflectgym.trainers.autoact.stages import NothingMade, StageCounts, describe_counts

SHOTS = 3
PARTS_TEMPERATURE = 0.0  # the pages give these questions their variety
SHARES = {SINGLE: 5, "bridge": 5, "comparison": 1, "yes_no": 1}  # four in five of HotpotQA's are bridges
FORM = "Write Question: and the question, then on a new line Answer: and a short answer."
Draft = dict[str, Any]  # the `reply`, with the `pair` that it holds or the `reason` why it holds none
_PAIR = re.compile(r"(?is)question\**:[*\s]*(.+?)\s*\**answer\**:[* \t]*([^\n]*)")


@dataclass
class SelfInstruct:
    """The stage that writes new questions, in rounds that each add to the pool of examples."""

    model: ChatModel
    env: ToolEnv
    brief: Brief
    settings: AutoActSettings
    grounding: Grounding | None
    kinds: Sequence[str]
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
        counts, self._open_kinds = Counter(generated=0, kept=0), list(self.kinds)
        made = Counter[str]()
        with progress("Self-instruct", wanted) as advance:
            while counts["kept"] < wanted and self._open_kinds:
                if not (left := wanted * self.settings.tries - counts["generated"]):
                    break
                # Near the end a whole round would mostly be thrown away.
                size = min(self.settings.per_round, left, (wanted - counts["kept"]) * self.settings.tries)
                seed = stable_number(self.seed, counts["generated"])
                generate = self._round(size, made, pool, generator, seed)
                drafts = saves.once(f"{folder.stem}-drafts-{counts['generated']}", generate)
                counts["generated"] += len(drafts)
                for draft in drafts:
                    pair = read_pair(draft["pair"]) if "pair" in draft else None
                    fault = self._fault(pair) if pair else draft["reason"]
                    fault = fault or ("surplus" if counts["kept"] == wanted else None)
                    counts[fault or "kept"] += 1
                    if pair and not fault:
                        pool.append(pair)
                        made[pair.kind] += 1
                        append_json_lines(folder / FILE, [asdict(pair)])
                        advance()
                    else:
                        append_json_lines(
                            folder / "rejected.jsonl", [{"reason": fault, "reply": draft["reply"]}]
                        )
        self._check(counts)
        return {**counts, **{f"kept_{kind}": made[kind] for kind in self.kinds if len(self.kinds) > 1}}

    def _round(
        self, size: int, made: Counter[str], pool: Sequence[Pair], generator: random.Random, seed: int
    ) -> Callable[[], list[Draft]]:
        """Draw a round's passages now, since a resumed run must walk alike, and write from them later."""
        is_single, writings = list[bool](), list[Writing]()
        for _ in range(size):
            if not self._open_kinds:
                break
            if (kind := self._next_kind(made, generator)) == SINGLE or self.grounding is None:
                is_single.append(True)
                continue
            try:
                writings.append(WRITERS[kind](self.grounding, generator))
                is_single.append(False)
            except NoPages as error:
                warn(f"No more {kind} questions can be written: the searches find no page that {error}.")
                self._open_kinds.remove(kind)
        passages = [
            self.grounding.passage(generator) if self.grounding else None for _ in filter(None, is_single)
        ]
        asks = [self._ask(passage, pool, generator) for passage in passages]

        def generate() -> list[Draft]:
            replies = whole_replies(self.model, asks, seed) if asks else []
            singles = (_read_draft(*reply, passage) for reply, passage in zip(replies, passages, strict=True))
            composed = iter(_composed(self.model, writings, seed))
            # They keep the order of the draw, or the surplus would all be of one kind.
            return [next(singles if single else composed) for single in is_single]

        return generate

    def _next_kind(self, made: Counter[str], generator: random.Random) -> str:
        """Draw a kind by how far it is short of its share, since some lose more drafts than others."""
        if len(kinds := self._open_kinds) == 1:
            return kinds[0]
        whole = sum(SHARES[kind] for kind in kinds)
        short = [max(0.01, self.settings.questions * SHARES[kind] / whole - made[kind]) for kind in kinds]
        return generator.choices(kinds, short)[0]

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
        if self.grounding and (fault := self.grounding.fault(task, pair)):
            return fault
        self._keys.add(key)
        return None

    def _check(self, counts: StageCounts) -> None:
        if not counts["kept"]:
            raise NothingMade(
                f"Every question was dropped ({describe_counts(counts)}). Try a larger model= or "
                "algo.meta_agent=, clearer examples in policy.brief=, other algo.kinds=, or a higher "
                "policy.max_action_tokens."
            )
        if counts["kept"] < self.settings.questions:
            warn(
                f"Self-instruct gave {counts['kept']} of {self.settings.questions} questions. See algo.tries."
            )


def _read_draft(reply: str, whole: bool, passage: str | None) -> Draft:
    match = _PAIR.search(reply)
    if match is None or not match[2].strip() or (not whole and match.end() == len(reply)):
        return {"reason": "malformed", "reply": reply}
    pair = Pair(match[1].strip(), match[2].strip().removesuffix("."), passage)
    return {"pair": asdict(pair), "reply": reply}


def _composed(model: ChatModel, writings: Sequence[Writing], seed: int) -> list[Draft]:
    drafts: list[Draft] = [{"reason": "malformed", "reply": ""} for _ in writings]

    def dialogue(index: int) -> Dialogue:
        try:
            ask = next(writings[index])
            while True:
                ask = writings[index].send(without_thought((yield ask)))
        except StopIteration as end:
            drafts[index] = {"pair": asdict(end.value), "reply": end.value.text}
        except Dropped as dropped:
            drafts[index] = dict(zip(("reason", "reply"), dropped.args, strict=True))
        except Rejected:
            return

    if writings:
        parts = model.at_temperature(PARTS_TEMPERATURE)
        parts.converse([dialogue(index) for index in range(len(writings))], seed, lambda *_: None)
    return drafts
