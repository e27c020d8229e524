"""Units: how they are spelled, which one a question asks in, and whether an answer's unit fits that."""

import re
from collections.abc import Sequence

# Units of one kind differ only in scale. A unit's first spelling is its name, and any may take a plural s.
_KINDS = {
    "dollars": "$ dollar usd us$ buck, ¢ cent penny pennies, nickel, dime, quarter",
    "euros": "€ euro eur",
    "yen": "¥ yen jpy",
    "rupees": "₹ rupee inr rs",
    "share": "% percent pct percentage",
    "group": "pair, dozen",
    "angle": "° degree deg",
    "length": """mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre,
        inch inches ", ft foot feet ', yd yard, mi mile""",
    "land": "acre, hectare",
    "mass": "mg milligram, g gram, kg kilogram, oz ounce, £ pound gbp lb, ton tonne",
    "volume": """ml milliliter millilitre, l liter litre, gal gallon, qt quart, pt pint, cup, tsp teaspoon,
        tbsp tablespoon""",
    "time": """ms millisecond, s sec second, min minute, h hr hour, day, wk week, fortnight, mo month,
        yr year, decade, century centuries, millennium millennia""",
    "clock": "am, pm",
    "temperature": "celsius °c, fahrenheit °f",
    "power": "w watt, kw kilowatt",
    "energy": "joule, kj kilojoule, kwh, cal calorie, kcal",
    "force": "newton, kn kilonewton",
    "voltage": "volt",
    "data": "byte, kb kilobyte, mb megabyte, gb gigabyte, tb terabyte",
    "frequency": "hz hertz",
    "speed": "mph, kph",
}
_SPELLINGS = [(kind, unit.split()) for kind, units in _KINDS.items() for unit in units.split(",")]
_UNIT_OF_WORD = {word: words[0] for _, words in _SPELLINGS for word in words}
_KIND_OF_UNIT = {words[0]: kind for kind, words in _SPELLINGS}
_CAPITALS = {"L": "l", "W": "w", "N": "newton", "J": "joule", "V": "volt"}
_PARTS = {"mph": ["mi", "h"], "kph": ["km", "h"], "celsius": ["°", "C"], "fahrenheit": ["°", "F"]}
POWERS = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}

# These make a bare number another one, so they must be asked for. `m` and `mm` may be millions.
_SCALING = {
    *("¢", "nickel", "dime", "quarter", "%", "pair", "dozen", "m", "mm"),
    *("fortnight", "decade", "century", "millennium"),
}
# "How far?" asks in metres if the question has no other unit of length.
_ASKS_FOR_KIND = {
    "length": r"how (?:far|long|tall|high|wide|deep)|distance|length|height|width|depth|perimeter|radius",
    "dollars": r"how much|cost|price",
}
_ADJECTIVES = r"(?:(?:more|fewer|less|total|extra|additional|whole|full|square|sq|cubic) )*"
_HOW_MANY = re.compile(rf"\bhow many {_ADJECTIVES}([a-z]+)")
# A singular, as in "in second place", asks for nothing. Nor does the "percent" of "20 percent".
_IN_UNIT = re.compile(
    rf"\b(?:in|number of) {_ADJECTIVES}([a-z]+s|feet|[ckm]?[mgl]|ft|[mk]ph|[$¢%])(?![\w'-])"
    r"|\b(?:what|which|a|the|in) (percent(?:age)?|%)(?!\w)"
)


def unit_named(word: str) -> str | None:
    """The one name for `kg`, `Kilograms` and `kgs`. Most lone capitals, as in `5M`, are no unit."""
    if len(word) == 1 and word.isupper():
        return _CAPITALS.get(word)
    word = word.lower()
    return _UNIT_OF_WORD.get(word) or (_UNIT_OF_WORD.get(word.removesuffix("s")) if word[2:] else None)


def units_named(word: str, power: str = "") -> list[str]:
    """The units in a word: one for `kg`, two for `mph`, and none for `pears`."""
    unit = unit_named(word)
    return _PARTS.get(unit, [unit + power]) if unit else []


def asking_part(question: str) -> str:
    """The sentences that end in a question mark, and the last one, in lower case."""
    *earlier, last = re.split(r"(?<=[.?!]) ", " ".join(question.lower().split()))
    return " ".join([*(sentence for sentence in earlier if sentence.endswith("?")), last])


def asked_in(question: str) -> list[str]:
    """The words that say what the answer counts, such as `cents` in "How many cents?" and "…, in cents?"."""
    asking = asking_part(question)
    return _HOW_MANY.findall(asking) or [unit or percent for unit, percent in _IN_UNIT.findall(asking)]


def units_fit(units: Sequence[str], of_gold: Sequence[str], question: str) -> bool:
    """Whether an answer's units are the gold's or, where it has none, may be those that are asked for."""
    if any(ours != theirs for ours, theirs in zip(units, of_gold, strict=False)):
        return False
    if not (further := units[len(of_gold) :]):
        return True
    asked = {unit for word in asked_in(question) for unit in units_named(word)}
    # The "s" of "Tom's" and the "m" of "p.m." are no units.
    words = re.findall(r"[$¢€£¥₹%°]|[A-Za-z]+(?:['’.][A-Za-z]+)*", question)
    named = {unit for word in words for unit in units_named(word)}
    if not all(_is_asked(unit, asked, named, question) for unit in further if _scales(unit)):
        return False
    own = units[0].partition("^")[0]
    rivals = _of_its_kind(own, asked) or _of_its_kind(own, named)
    return bool(of_gold) or not rivals or own in rivals


def _scales(unit: str) -> bool:
    """`m^2` can only be an area, but a power makes no other unit safe."""
    base, _, power = unit.partition("^")
    return base in _SCALING and not (power and _KIND_OF_UNIT[base] == "length")


def _is_asked(unit: str, asked: set[str], named: set[str], question: str) -> bool:
    if asked_in(question):
        return unit in asked
    wording = _ASKS_FOR_KIND.get(_KIND_OF_UNIT.get(unit, ""))
    return bool(wording and re.search(wording, asking_part(question))) and _of_its_kind(unit, named) == {unit}


def _of_its_kind(unit: str, others: set[str]) -> set[str]:
    return {other for other in others if _KIND_OF_UNIT.get(other, other) == _KIND_OF_UNIT.get(unit, unit)}
