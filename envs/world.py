"""A generated world: named entities, and typed relations between them, each behind one or two tools."""

import random
from dataclasses import dataclass
from itertools import product

from reflectgym.cache import stable_number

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
