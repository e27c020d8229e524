"""English around a number: numbers in words, units, and which words leave a number as it is."""

import re


def _words(text: str) -> list[str]:
    return text.split()


_ONES = _words("one two three four five six seven eight nine")
_TEENS = _words("ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen")
_TENS = _words("twenty thirty forty fifty sixty seventy eighty ninety")
_SMALL = {
    **{word: value for value, word in enumerate(["zero", *_ONES, *_TEENS])},
    **{word: 10 * value for value, word in enumerate(_TENS, 2)},
}
SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}

_ONE = f"(?:{'|'.join(_ONES)})"
_TO_99 = rf"(?:(?:{'|'.join(_TENS)})(?:[- ]{_ONE})?|{'|'.join(_TEENS)}|{_ONE})\b"
_TO_999 = f"(?:{_ONE} hundred(?: (?:and )?{_TO_99})?|{_TO_99})"
_TO_999_999 = f"{_TO_999}(?: thousand(?:,? (?:and )?{_TO_999})?)?"
IN_WORDS = rf"\b(?:zero|{_TO_999_999})\b"

# A unit's spellings, of which the first is its name. Any of them may take a plural s.
_UNITS = """$ dollar usd us$ buck, ¢ cent penny pennies, € euro eur, £ pound gbp lb, ¥ yen jpy,
₹ rupee inr rs, % percent pct, ° degree deg, mm millimeter millimetre, cm centimeter centimetre,
m meter metre, km kilometer kilometre, inch inches ", ft foot feet ', yd yard, mi mile, mg milligram,
g gram, kg kilogram, oz ounce, ton tonne, ml milliliter millilitre, l liter litre, gal gallon, qt quart,
pt pint, cup, ms millisecond, s sec second, min minute, h hr hour, day, wk week, mo month, yr year,
am, pm, celsius °c, fahrenheit °f, w watt, kw kilowatt, kwh, kb kilobyte, mb megabyte, gb gigabyte,
tb terabyte, hz hertz, mph, kph"""
_UNIT_OF_WORD = {word: unit.split()[0] for unit in _UNITS.split(",") for word in unit.split()}
_PARTS_OF_UNIT = {"mph": ["mi", "h"], "kph": ["km", "h"], "celsius": ["°", "C"], "fahrenheit": ["°", "F"]}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}

# In a sentence, the number must follow one of these, so that "the root of 5" and "exceeds 5" state nothing.
_STATING = set(
    _words("""is are was were be been equals has have had get gets got make makes made need needs needed
    cost costs take takes took earn earns earned pay pays paid spend spends spent sell sells sold buy buys
    bought save saves saved eat eats ate use uses used read reads run runs ran walk walks walked give gives
    gave receive receives received weigh weighs weighed contains holds leaves remain remains owns produces
    travels traveled travelled drove him her them it's that's there's answer total so thus therefore hence""")
)
_SHORT_WORDS = set(_words("a an as at be by do go he i in is it my of on so tv we"))
# Any of these could negate, bound, hedge or work on the number, wherever it stands.
_CHANGING = {
    *_SMALL,
    *SCALES,
    *_words("""not no never cannot neither nor none either or except excluding but unless if whether maybe
    perhaps possibly might wrong incorrect false untrue impossible unknown undefined versus vs instead
    otherwise than least most over under above below beyond between up down upward upwards onward onwards
    max maximum minimum bound limit almost nearly ish odd something plus minus negative negated opposite
    inverse reciprocal reversed multiplied divided added subtracted multiple factor squared cubed root sqrt
    power factorial log ln exp sin cos tan mod modulo pi tau infinity half halve halved twice double doubled
    thrice triple tripled quadruple quadrupled fold third quarter fourth fifth sixth seventh eighth ninth
    tenth eleventh twelfth score gross grand thou mil mill mio mln mn bn bil bln trn lakh lac crore kilo mega
    giga mille binary hex octal base"""),
}
_CHANGING_FORM = re.compile(r"illi?[oaó]n|illiard|n't$|(?:teen|tie|hundred|thousand)ths?$")
_WORD = r"[A-Za-zÀ-ÖØ-öø-ÿ]+(?:['-][A-Za-z]+)*"
_FILLER = re.compile(r"(?:\b(?:exactly|about|approximately|only|just|a total of|equal to) )+$")
_AFTER = re.compile(rf"""(?:, |[ /]| / )?(°[CF]\b|[$¢€£¥₹%°"']|{_WORD})(\^[23](?!\d))?""")


def value_of_words(words: str) -> int:
    """The value of a match of `IN_WORDS`."""
    value = 0
    for word in re.findall("[a-z]+", words.lower()):
        if word == "hundred":
            value += value % 1000 * 99
        elif word == "thousand":
            value *= 1000
        elif word != "and":
            value += _SMALL[word]
    return value


def unit_named(word: str) -> str | None:
    """The one name for `kg`, `Kilograms` and `kgs`. A lone capital, as in `5M`, is no unit but for `L`."""
    if len(word) == 1 and word.isupper() and word not in "LW":
        return None
    word = word.lower()
    return _UNIT_OF_WORD.get(word) or (_UNIT_OF_WORD.get(word.removesuffix("s")) if word[2:] else None)


def is_label(text: str) -> bool:
    """Whether this only names a quantity, as `x` and `Total cost` do."""
    words = [word.rstrip(",:") for word in text.lower().split()]
    return all(re.fullmatch(_WORD, word) and not _changes_a_number(word) for word in words)


def leads_to_a_number(text: str) -> bool:
    """Whether a number after these words is stated outright, as it is after `She sold` or `Total:`."""
    text = _FILLER.sub("", text.lower())
    if not text:
        return True
    return is_label(text) and (text.rstrip().endswith(":") or (text[-1] == " " and _last(text) in _STATING))


def units_after(text: str) -> list[str] | None:
    """The units among the words that follow a number. None if they do more than say what is counted."""
    text = re.sub(r"\bper cent\b", "percent", re.sub(r"\b([ap])\.m\b\.?", r"\1m", text))
    units: list[str] = []
    position, power, previous = 0, "", ""
    while position < len(text):
        if not (found := _AFTER.match(text, position)):
            return None
        position, word = found.end(), found[1]
        unit, lower = unit_named(word), word.lower()
        if unit:
            units += _PARTS_OF_UNIT.get(unit) or [unit + (found[2] or power)]
        elif (
            _changes_a_number(lower)
            or (found[2] and not lower.startswith("unit"))
            or (len(word) < 3 and lower not in _SHORT_WORDS and lower not in _POWERS)
            # `5a` and `5 i` are algebra, and `5 a day` is not.
            or (len(word) == 1 and position == len(text))
        ):
            return None
        # "April and May" is a name, where "and more" or "and change" adds to the number.
        if previous in ("and", "point") and not word[0].isupper():
            return None
        power, previous = _POWERS.get(lower, ""), lower
    return None if previous == "and" else units


def _last(text: str) -> str:
    return text.split()[-1].rstrip(",") if text.strip() else ""


def _changes_a_number(word: str) -> bool:
    return any(
        part in _CHANGING or part.removesuffix("s") in _CHANGING or _CHANGING_FORM.search(part)
        for part in word.split("-")
    )
