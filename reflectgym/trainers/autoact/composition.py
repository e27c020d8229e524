"""Questions over two pages. A small model can't write one whole, so it writes the parts, and they are joined.

It is the way of MuSiQue (Trivedi et al., 2022) and MQA-QG (Pan et al., 2021), with one model for every part.
"""

import random
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass

from reflectgym.envs.data.queries import names_in
from reflectgym.policies.dialogue import Ask, few_shot
from reflectgym.tools.summary import split_sentences
from reflectgym.trainers.autoact import composition_prompts as prompts
from reflectgym.trainers.autoact.grounding import YEAR, Grounding, Page, holds
from reflectgym.trainers.autoact.questions import Dropped, Pair

Writing = Generator[Ask, str, Pair]

HAS_A_PREAMBLE = 0.4  # People often open with a fact about the first page, which must not distract.
_BRACKETS = re.compile(r" ?\(.*?\)")
_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_FIGURE = re.compile(rf"(?<![\w.,])(?:\d\d? {_MONTH} \d{{4}}|{_MONTH} \d\d?, \d{{4}}|\d[\d,.]*\d)(?!\w)")
_EVENTS = ("born", "founded", "formed", "released", "published", "opened", "built", "established", "created")


@dataclass(frozen=True)
class Card:
    """What the model read from a page. A field is empty where the page doesn't bear it out."""

    kind: str
    plural: str
    origin: str
    event: str
    year: str


def bridge(grounding: Grounding, generator: random.Random) -> Writing:
    """A question about one page, whose subject is not named but described from a page that mentions it."""
    first, second = grounding.linked_pages(generator)
    return _bridge(first, second, random.Random(generator.random()))


def comparison(grounding: Grounding, generator: random.Random) -> Writing:
    """Which of two subjects of one kind began first, or last."""
    return _comparison(grounding, grounding.dated_page(generator), random.Random(generator.random()))


def yes_no(grounding: Grounding, generator: random.Random) -> Writing:
    """Whether two subjects share a trait. Half of the drafts aim at each answer."""
    return _yes_no(grounding, grounding.page(generator), random.Random(generator.random()))


# Each draws its first pages at once, so that the walk doesn't depend on the order of the model's replies.
WRITERS: dict[str, Callable[[Grounding, random.Random], Writing]] = {
    "bridge": bridge,
    "comparison": comparison,
    "yes_no": yes_no,
}


def _bridge(first: Page, second: Page, generator: random.Random) -> Writing:
    """Only the first page says who is meant, and only the second has the answer."""
    if holds(second.whole, first.name):
        raise Dropped("one_page", f"{second.name}: its page names {first.name}")
    answers = [(text, answer) for text, answer in _answers(second) if not holds(first.whole, answer)]
    if not answers:
        raise Dropped("one_page", f"{second.name}: no fact of its own")
    start, end, answer = yield from _one_hop(second, *generator.choice(answers))
    question = start + (yield from _description(first, second)) + end
    question = question[0].upper() + question[1:]
    if holds(question, second.name) or holds(first.whole, answer):
        raise Dropped("one_page", question)
    if generator.random() < HAS_A_PREAMBLE and not holds(first.opening, second.name):
        question = f"{_BRACKETS.sub('', first.opening)} {question}"
    return Pair(question, answer, *_sources("bridge", first, second))


def _one_hop(page: Page, sentence: str, answer: str) -> Generator[Ask, str, tuple[str, str, str]]:
    """A question's words before and after the page's name, and its answer, which the model must read back."""
    shown = f"[{page.title}] {sentence}"
    asked = (yield _ask(prompts.QUESTION, f"{shown}\nSubject: {page.name}\nAnswer: {answer}")).strip()
    parts = re.split(rf"(?:\b[Tt]he )?\"?{re.escape(page.name)}\"?", asked)
    if len(parts) != 2 or not asked.endswith("?") or "\n" in asked:
        raise Dropped("malformed", asked)
    read = (yield _ask(prompts.READING, f"{shown}\nQuestion: {asked}")).strip().removesuffix(".")
    if not (holds(sentence, read) and (holds(read, answer) or holds(answer, read))):
        raise Dropped("not_read_back", f"{asked} {answer}, and not {read}")
    return parts[0], parts[1], max(answer, read, key=len)


def _description(first: Page, second: Page) -> Generator[Ask, str, str]:
    """The second page's subject in words that lead to the first, such as "the author of Kidnapped"."""
    opening, *rest = split_sentences(first.text)
    linking = "" if second.name in opening else next((one for one in rest if second.name in one), "")
    request = f"[{first.title}] {opening}{linking}".strip() + f"\nWhat is {second.name} to {first.name}?"
    reply = yield _ask(prompts.LINK, request)
    match = re.fullmatch(
        rf".*?{re.escape(second.name)}\"? (?:is|was|are|were) ((?:the|an?) .+)\.", reply.strip()
    )
    if match is None:
        raise Dropped("malformed", reply)
    if not holds(match[1], first.name):
        raise Dropped("one_page", reply)
    return match[1]


def _answers(page: Page) -> list[tuple[str, str]]:
    """The names, dates and numbers that could be asked for, each after its sentence."""
    own, found = set(page.title.lower().split()), []
    for sentence in map(str.strip, split_sentences(page.text)):
        # Brackets hold spellings and translations, and a sentence's first word is capitalised anyway.
        prose = _FIGURE.sub("0", _BRACKETS.sub(" ()", sentence))
        names = [
            name.removesuffix("'s")
            for name in names_in(prose)
            if not prose.startswith(name) and name in sentence
        ]
        spans = [name for name in names if len(name) > 2 and own.isdisjoint(name.lower().split())]
        found += [(sentence, span) for span in spans + _FIGURE.findall(sentence)]
    return found


def _comparison(grounding: Grounding, first: Page, generator: random.Random) -> Writing:
    one = yield from _card(first)
    if not (one.kind and one.year):
        raise Dropped("unsupported", f"{first.name}: no kind or year")
    second = _partner(
        grounding, first, one, generator, lambda page: holds(page.opening, _head(one.kind)) and page.is_dated
    )
    other = yield from _card(second)
    if other.event != one.event or other.year == one.year:
        raise Dropped("unsupported", f"{first.name} and {second.name}: no years to compare")
    is_first = generator.random() < 0.7
    answer = first if (one.year < other.year) == is_first else second
    pages = generator.sample([first, second], 2)
    which = "Who" if one.event == "born" else f"Which {_head(one.kind)}"
    when = generator.choice(("first", "earlier") if is_first else ("later", "more recently"))
    question = f"{which} was {one.event} {when}, {pages[0].name} or {pages[1].name}?"
    return Pair(question, answer.name, *_sources("comparison", *pages))


def _yes_no(grounding: Grounding, first: Page, generator: random.Random) -> Writing:
    card, is_yes = (yield from _card(first)), generator.random() < 0.5
    if not (card.kind and card.plural):
        raise Dropped("unsupported", f"{first.name}: no kind")
    if card.origin and generator.random() < 0.5:
        trait, needed, telling = f"{card.origin} {card.plural}", [card.origin, card.kind], card.origin
    else:
        trait, needed, telling = card.plural, [card.kind], _head(card.kind)

    def fits(page: Page) -> bool:
        return all(holds(page.opening, word) for word in needed) if is_yes else not holds(page.text, telling)

    # For a no, the partner is alike in all but the trait.
    alike = (
        card if is_yes else Card(*((card.kind, "", "") if len(needed) > 1 else ("", "", card.origin)), "", "")
    )
    pages = generator.sample([first, _partner(grounding, first, alike, generator, fits)], 2)
    form = generator.choice(("Are {} and {} both {}?", "Are both {} and {} {}?"))
    question = form.format(pages[0].name, pages[1].name, trait)
    return Pair(question, "yes" if is_yes else "no", *_sources("yes_no", *pages))


def _partner(
    grounding: Grounding, first: Page, card: Card, generator: random.Random, fits: Callable[[Page], bool]
) -> Page:
    """A page that is like the first. Neither names the other, or one might answer for both."""
    for page in grounding.pages_like(f"{card.origin} {card.kind}", first, generator):
        if fits(page) and not holds(first.whole, page.name) and not holds(page.whole, first.name):
            return page
    raise Dropped("no_partner", first.name)


def _card(page: Page) -> Generator[Ask, str, Card]:
    reply = yield _ask(prompts.CARD, f"[{page.title}] {page.opening}")
    said = {name.lower(): value.strip() for name, value in re.findall(r"(?m)^(\w+): (.+)$", reply)}
    kind, plural, origin, began = (said.get(name, "") for name in ("kind", "plural", "origin", "began"))
    kind = kind if holds(page.opening, kind) else ""
    # The plural must be that of the kind, and the origin an adjective that stands in the page.
    plural = plural if kind and len(plural) > len(kind) and plural.startswith(kind[:-1]) else ""
    origin = origin if re.search(rf"\ban? (?:[\w-]+ )?{re.escape(origin)} \w", page.opening) else ""
    event, year = began.partition(" ")[0], YEAR.search(began)
    is_dated = event in _EVENTS and year is not None and year[0] in page.opening
    origin = "" if holds(kind, origin) or not origin.istitle() else origin
    return Card(kind, plural, origin, *((event, year[0]) if year and is_dated else ("", "")))


def _ask(prompt: prompts.Prompt, request: str) -> Ask:
    return Ask(few_shot(prompt.instruction, prompt.shots, [request]))


def _head(kind: str) -> str:
    return kind.split()[-1]


def _sources(kind: str, *pages: Page) -> tuple[str, str, tuple[str, ...]]:
    return "\n".join(page.whole for page in pages), kind, tuple(page.title for page in pages)
