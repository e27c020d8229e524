"""ToolWorld: chains of dependent calls in a generated world. It needs no data."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from reflectgym.actions import Call
from reflectgym.envs.loop.context import write_plan
from reflectgym.envs.loop.env import ToolEnv
from reflectgym.envs.loop.settings import EnvSettings
from reflectgym.envs.toolworld_synonyms import paraphrase
from reflectgym.episode import CallResult, Need, Task, ToolSpec
from reflectgym.errors import InputError, ToolError, check_choice, did_you_mean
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
    """A link from one type of entity to another. A mirrored one has a second tool that does its job."""

    phrase: str  # such as "former legal mentor"
    source: str
    target: str
    mirrored: bool = False

    @property
    def tools(self) -> tuple[str, ...]:
        """The names of the tools that follow it."""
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
        """The entity that the relation leads to from the named one."""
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
    """The settings of ToolWorld."""

    seed: int = 0
    """The seed of the world. It is not the run's, so that runs with different seeds face the same tasks."""
    tools: Annotated[int, Field(ge=5, le=MAX_TOOLS)] = 8
    """The number of tools in the world."""
    hops: list[Annotated[int, Field(ge=1, le=MAX_HOPS)]] = field(default_factory=lambda: [1, 2])
    """The lengths of the chains of calls. Tasks take these lengths in turn."""
    train_tasks: Annotated[int, Field(ge=1, le=1_000_000)] = 4000
    """The number of tasks in the train split."""
    paraphrase: bool = False
    """Whether questions describe each tool in other words than its name, so that matching words fails."""
    max_steps: int = 0
    """The most steps in an episode. 0 allows the longest chain, the answer and two steps to spare.
    Where tools are retrieved, it also allows a search for each call."""

    def __post_init__(self) -> None:
        if not self.hops:
            raise InputError("env.hops is empty. Give lengths of chains, such as env.hops=[1,2].")
        super().__post_init__()

    @property
    def retrieves(self) -> bool:
        """Whether there are too many tools to offer them all."""
        return self.tools > self.k

    def step_limit(self) -> int:
        return self.max_steps or max(self.hops) * (2 if self.retrieves else 1) + 3

    def for_protocol(self) -> dict[str, Any]:
        described = super().for_protocol()
        if not self.paraphrase:
            del described["paraphrase"]  # a protocol that lacks it has the plain questions
        return described


class ToolWorld(ToolEnv):
    """Questions about a generated world, which take a chain of dependent calls to answer."""

    Settings = ToolWorldSettings
    settings: ToolWorldSettings
    cannot_pose = "only its generator knows the world's answers"

    def load_tasks(self, split: str) -> Sequence[Task]:
        check_choice("split", split, SPLITS)
        unseen, settings = split == "unseen_tools", self.settings
        self.world = World(settings.seed, "test" if unseen else split, settings.tools, unseen)
        self._known_worlds = [self.world]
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
            tasks.append(self._paraphrased(task) if settings.paraphrase else task)
        return tasks

    def with_question(self, question: str) -> ToolEnv:
        """A new question may name an entity of any split, so its tools know the whole world."""
        whole, settings, unseen = self._unstarted_copy(), self.settings, self.split == "unseen_tools"
        whole._known_worlds = [World(settings.seed, part, settings.tools, unseen) for part in _SHARE_OF_NAMES]
        whole._load_shared_tools()
        return super(ToolWorld, whole).with_question(question)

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
            yield Tool(spec, partial(_look_up, self._known_worlds, relation))

    def alternatives(self, call: Call) -> list[Call]:
        alike = self._relation_of[call.name].tools if call.name in self._relation_of else ()
        return [Call(name, call.arguments) for name in alike if name != call.name]

    def irrelevant_result(self, call: Call, generator: random.Random) -> str:
        relation = generator.choice(self.world.relations)
        others = [
            name for name in self.world.entities[relation.source] if name not in call.arguments.values()
        ]
        return _look_up([self.world], relation, **{relation.source: generator.choice(others)}).text

    def found_in(self, result: CallResult) -> str:
        if result.call.name not in self._relation_of:
            return "more tools"
        subject, _, name = result.text.removesuffix(".").rpartition(" is ")
        return name if result.met else subject.replace("The", "the", 1)

    def sought_by(self, call: Call) -> str:
        if call.name not in self._relation_of:
            return "a tool"
        task = self.episode.task
        # In the question's words, since a policy may not have been shown the tool yet.
        for need, phrase in zip(task.needs or (), _read(task.question)[0], strict=False):
            if need.allows(call.name) and need.call.arguments == call.arguments:
                return f"the {phrase}"
        return f"the {self._relation_of[call.name].phrase}"

    def thought(self, call: Call) -> str:
        if call.name not in self._relation_of:
            return super().thought(call)
        # Naming the later links, while the question is fresh, shows a small model when to stop.
        later = [need.call for need in self.episode.unmet_needs[1:]]
        return f"I need {', then '.join(map(self.sought_by, [call, *later]))}."

    def plan(self, question: str) -> str:
        phrases, name = _read(question)
        return write_plan(f"name the {phrases[-1]}", [name], "a name", [f"find the {p}" for p in phrases])

    def _paraphrased(self, task: Task) -> Task:
        """The same chain of calls, asked for in other words."""
        generator = random.Random(stable_number(self.settings.seed, "paraphrase", task.id))
        phrases = [paraphrase(phrase, generator) for phrase in _read(task.question)[0]]
        names = [name for need in task.needs or () for name in need.call.arguments.values()]
        return replace(task, question=_ask(phrases, names[0]), extra=_subquestions(phrases, names))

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
        steps, phrases = list(zip(chain, names, strict=False)), [link.phrase for link in chain]
        return Task(
            id=task_id,
            question=_ask(phrases, names[0]),
            answers=(names[-1],),
            needs=tuple(
                Need(Call(link.tools[0], {link.source: name}), link.tools[1:], f"{link.phrase}:{name}")
                for link, name in steps
            ),
            tags={"hops": str(hops)},
            extra=_subquestions(phrases, names[:-1]),
        )


def _ask(phrases: Sequence[str], name: str) -> str:
    """The question that follows these relations in turn, from the named entity."""
    return "Name " + "".join(f"the {phrase} of " for phrase in reversed(phrases)) + f"{name}."


def _read(question: str) -> tuple[list[str], str]:
    """The inverse of `_ask`."""
    text = question.removeprefix("Name the ").removesuffix(".")
    *phrases, name = text.replace(" of the ", " of ").split(" of ")
    return phrases[::-1], name


def _subquestions(phrases: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    return {"subquestions": [f"the {phrase} of {name}" for phrase, name in zip(phrases, names, strict=True)]}


def _look_up(worlds: Sequence[World], relation: Relation, /, **arguments: str) -> ToolResult:
    name = arguments[relation.source].strip().capitalize()
    world = next((world for world in worlds if world.type_of.get(name) == relation.source), None)
    if world is None:
        raise ToolError(
            f"No {relation.source} is named {name[:40]}.{_hint(worlds, relation.source, name[:40])}"
        )
    text = f"The {relation.phrase} of {name} is {world.follow(relation, name)}."
    return ToolResult(text, evidence=(f"{relation.phrase}:{name}",))


def _hint(worlds: Sequence[World], kind: str, name: str) -> str:
    """What the name belongs to instead, or else the nearest name of the right kind."""
    if other := next((world.type_of[name] for world in worlds if name in world.type_of), None):
        return f" It is a {other}."
    return did_you_mean(name, (known for world in worlds for known in world.entities[kind]))
