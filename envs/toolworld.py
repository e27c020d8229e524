"""ToolWorld: chains of dependent calls in a generated world. It needs no data."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from reflectgym.actions import Call
from reflectgym.envs.loop.context import write_plan
from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.episode import Need, Task, ToolSpec
from reflectgym.errors import InputError, ToolError, check_choice, check_range
from reflectgym.io.cache import stable_number
from reflectgym.rewards.metrics import exact_match
from reflectgym.tools.tool import Tool, ToolResult

TYPES = ("person", "city", "company", "ship")
MAX_TOOLS = 50_000

# "source noun target". Each list's first rows form a closed graph, so that five tools allow any chain.
_SEEN = """
person mentor person, person birthplace city, city mayor person, person employer company,
company founder person, company base city, city ferry ship, ship captain person,
ship port city, ship owner company, company flagship ship, city bank company,
person yacht ship, city twin city, company parent company, ship escort ship,
person doctor person, person home city, city judge person, person insurer company,
company lawyer person, company market city, city tug ship, ship pilot person,
ship destination city, ship builder company, company tanker ship, city bakery company,
person boat ship, city neighbour city, company supplier company, ship tender ship"""
_UNSEEN = """
person tutor person, person refuge city, city sheriff person, person sponsor company,
company director person, company outpost city, city barge ship, ship cook person,
ship harbour city, ship operator company, company freighter ship, city brewery company,
person canoe ship, city ally city, company auditor company, ship sister ship,
person coach person, person retreat city, city poet person, person publisher company,
company clerk person, company depot city, city dredger ship, ship engineer person,
ship origin city, ship broker company, company trawler ship, city mill company,
person raft ship, city suburb city, company rival company, ship replica ship"""
_WHEN = """first second third fourth fifth last next former future current early late old new daily weekly
monthly yearly spring summer autumn winter morning evening weekend holiday interim lifelong recent original
previous seasonal annual ancient modern temporary permanent initial final eventual"""
_HOW = """legal official private public secret local foreign royal chief deputy senior junior main minor
northern southern eastern western central coastal rural urban honorary elected appointed listed licensed
preferred reserve regional national civil naval academic medical financial technical cultural formal
nominal"""

# A name is one syllable from each list. A small model can copy a name that it never saw, piece by piece.
_HEADS = """Bal Bel Bor Cal Cor Dal Dar Dor El Fal Fen Gal Gar Gil Hal Hel Jar Kal Kel Kor Lan Lor Mal Mar
Mel Mor Nar Nor Or Pal Pel Quin Ral Ros Sal Sel Tal Tor Ul Val Vor Wil Yar Zan"""
_TAILS = """bert bury dale den don dor ford gan gard ham kin land ley lin low man mond mont more ness rick
ston ton vale van vin ward well wick win wood worth"""
HEADS, TAILS = _HEADS.split(), _TAILS.split()
WORDS = sorted({*TYPES, *f"{_SEEN} {_UNSEEN} {_WHEN} {_HOW}".replace(",", "").split()})

_SHARE_OF_NAMES = {"train": (0.0, 0.7), "validation": (0.7, 0.85), "test": (0.85, 1.0)}
MIRROR_EVERY = 4  # one tool in four mirrors another


@dataclass(frozen=True)
class Relation:
    phrase: str  # such as "former legal mentor"
    source: str
    target: str
    mirrored: bool = False

    @property
    def tools(self) -> tuple[str, ...]:
        name = self.phrase.replace(" ", "_")
        return (name, f"{name}_backup") if self.mirrored else (name,)


class World:
    """The part of a seed's world that one split lives in. No relation leads out of it."""

    def __init__(self, seed: int, part: str, tools: int, unseen_tools: bool) -> None:
        self.seed = seed
        names = [head + tail for head, tail in product(HEADS, TAILS)]
        random.Random(stable_number(seed, "names")).shuffle(names)
        start, end = (round(share * len(names)) for share in _SHARE_OF_NAMES[part])
        self.entities = {kind: names[start + index : end : len(TYPES)] for index, kind in enumerate(TYPES)}
        self.type_of = {name: kind for kind, members in self.entities.items() for name in members}
        self.relations = _relations(seed, tools, _UNSEEN if unseen_tools else _SEEN)

    def follow(self, relation: Relation, name: str) -> str:
        members = self.entities[relation.target]
        return members[stable_number(self.seed, relation.phrase, name) % len(members)]


def _relations(seed: int, tools: int, table: str) -> list[Relation]:
    """Plain relations first, then their near-duplicates: "mentor", "former mentor", "former legal mentor"."""
    count = tools - tools // MIRROR_EVERY
    rows = [row.split() for row in table.split(",")][: max(3, round(count * 0.8))]
    generator = random.Random(stable_number(seed, "relations"))
    variants = [("", row) for row in rows]
    for qualifiers in ([*_WHEN.split(), *_HOW.split()], map(" ".join, product(_WHEN.split(), _HOW.split()))):
        if len(variants) < count:
            more = list(product(qualifiers, rows))
            variants += generator.sample(more, min(len(more), count - len(variants)))
    mirrored = set(generator.sample(range(count), tools - count))
    return [
        Relation(f"{qualifier} {noun}".strip(), source, target, index in mirrored)
        for index, (qualifier, (source, noun, target)) in enumerate(variants)
    ]


SPLITS = ("train", "validation", "test", "unseen_tools")
MAX_HOPS = 5
HELD_OUT_TASKS = 500
DRAWS = 50  # for a question that the split doesn't have yet


@dataclass
class ToolWorldSettings(EnvSettings):
    seed: int = 0  # of the world, not of the run: runs with different seeds face the same tasks
    tools: int = 8
    hops: list[int] = field(default_factory=lambda: [1, 2])  # tasks take these lengths in turn
    train_tasks: int = 4000
    max_steps: int = 0  # 0: the longest chain, the answer and two to spare; with retrieval, more for searches

    def __post_init__(self) -> None:
        if not self.hops:
            raise InputError("env.hops is empty. Give lengths of chains, such as env.hops=[1,2].")
        for hops in self.hops:
            check_range("env.hops", hops, 1, MAX_HOPS)
        check_range("env.tools", self.tools, 5, MAX_TOOLS)
        check_range("env.train_tasks", self.train_tasks, 1, 1_000_000)
        super().__post_init__()

    def step_limit(self) -> int:
        return self.max_steps or max(self.hops) * (2 if self.tools > self.k else 1) + 3


class ToolWorld(ToolEnv):
    Settings = ToolWorldSettings
    cannot_pose = "only its generator knows the world's answers"

    def load_tasks(self, split: str) -> Sequence[Task]:
        check_choice("split", split, SPLITS)
        unseen, settings = split == "unseen_tools", self.settings
        self.world = World(settings.seed, "test" if unseen else split, settings.tools, unseen)
        self._relation_of = {name: relation for relation in self.world.relations for name in relation.tools}
        self._leaving: dict[str, list[Relation]] = {}
        for relation in self.world.relations:
            self._leaving.setdefault(relation.source, []).append(relation)
        generator = random.Random(stable_number(settings.seed, split))
        tasks, asked = [], set()
        for index in range(settings.train_tasks if split == "train" else HELD_OUT_TASKS):
            hops = settings.hops[index % len(settings.hops)]
            for _ in range(DRAWS):
                task = self._draw(f"{split}-{index}", hops, generator)
                if split == "train" or task.question not in asked:
                    break
            else:
                break  # a small world has no new question left, and repeats would narrow an interval falsely
            asked.add(task.question)
            tasks.append(task)
        return tasks

    def subset(self, tasks: Sequence[Task], limit: int) -> Sequence[Task]:
        return tasks[:limit]  # already in random order, with each length in turn

    def describe_data(self) -> dict[str, Any]:
        return {}  # it doesn't use the versioned grader

    def grade(self, answer: str) -> dict[str, float]:
        """A name is one word of letters, so punctuation and articles never tell two apart."""
        return {"success": max(exact_match(answer, gold) for gold in self.episode.task.answers)}

    def shared_tools(self) -> Iterable[Tool]:
        for name, relation in self._relation_of.items():
            source = relation.source
            schema = {"type": "object", "properties": {source: {"type": "string"}}, "required": [source]}
            spec = ToolSpec(name, f"the {relation.phrase} of a {source}", schema)
            yield Tool(spec, partial(_look_up, self.world, relation))

    def alternatives(self, call: Call) -> list[Call]:
        alike = self._relation_of[call.name].tools if call.name in self._relation_of else ()
        return [Call(name, call.arguments) for name in alike if name != call.name]

    def irrelevant_result(self, call: Call, generator: random.Random) -> str:
        relation = generator.choice(self.world.relations)
        others = [
            name for name in self.world.entities[relation.source] if name not in call.arguments.values()
        ]
        return _look_up(self.world, relation, **{relation.source: generator.choice(others)}).text

    def thought(self, call: Call) -> str:
        if call.name not in self._relation_of:
            return super().thought(call)
        return f"I need the {self._relation_of[call.name].phrase}."

    def plan(self, question: str) -> str:
        *phrases, name = (
            question.removeprefix("Name the ").removesuffix(".").replace(" of the ", " of ").split(" of ")
        )
        return write_plan(
            f"name the {phrases[0]}", [name], "a name", [f"find the {p}" for p in reversed(phrases)]
        )

    def _draw(self, task_id: str, hops: int, generator: random.Random) -> Task:
        while True:
            relation = generator.choice(self.world.relations)
            names, chain = [generator.choice(self.world.entities[relation.source])], []
            while True:
                chain.append(relation)
                names.append(self.world.follow(relation, names[-1]))
                if len(chain) == hops or relation.target not in self._leaving:
                    break
                relation = generator.choice(self._leaving[relation.target])
            # A name that came twice would let the answer be copied, or a call be skipped.
            if len(set(names)) == hops + 1:
                break
        steps = list(zip(chain, names, strict=False))
        return Task(
            id=task_id,
            question="Name " + "".join(f"the {link.phrase} of " for link in reversed(chain)) + f"{names[0]}.",
            answers=(names[-1],),
            needs=tuple(
                Need(Call(link.tools[0], {link.source: name}), link.tools[1:], f"{link.phrase}:{name}")
                for link, name in steps
            ),
            tags={"hops": str(hops)},
            extra={"subquestions": [f"the {link.phrase} of {name}" for link, name in steps]},
        )


def _look_up(world: World, relation: Relation, /, **arguments: str) -> ToolResult:
    name = arguments[relation.source].strip().capitalize()
    if world.type_of.get(name) != relation.source:
        raise ToolError(f"No {relation.source} is named {name[:40]}.")
    text = f"The {relation.phrase} of {name} is {world.follow(relation, name)}."
    return ToolResult(text, evidence=(f"{relation.phrase}:{name}",))
