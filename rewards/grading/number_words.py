"""English around a number: numbers in words, and the words that may stand before and after one.

A word must be listed here or stand in the question. Any other might negate, bound or scale the number.
"""

import re
from collections.abc import Set

from reflectgym.rewards.grading.units import POWERS, asking_part, units_named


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

# In a sentence, the number must follow one of these, so that "the root of 5" and "exceeds 5" state nothing.
_BEING = set(_words("is are was were be been equals"))
_VERBS = set(
    _words("""has have had get gets got make makes made need needs needed cost costs take takes took earn
    earns earned pay pays paid spend spends spent sell sells sold buy buys bought save saves saved eat eats
    ate use uses used read reads run runs ran walk walks walked give gives gave receive receives received
    weigh weighs weighed contains holds leaves remain remains owns produces travels traveled travelled drove
    work works worked drink drinks drank collect collects collected""")
)
_STATING = {
    *_BEING,
    *_VERBS,
    *_words("him her them it's that's there's answer total so thus therefore hence"),
}
_PRONOUNS = set(_words("a an the this that his her its their my our he she it they we you him them each"))
_PLACES = set(_words("of in on at for to from with per"))
_LEAD_INS = {
    *_STATING,
    *_PRONOUNS,
    *_PLACES,
    *_words("""i there and then now still finally together altogether overall all will would must can means
    final correct result solution value number amount sum count price profit time age length distance area
    volume weight speed average difference left remaining"""),
}
_HARMLESS = {
    *_PRONOUNS,
    *_PLACES,
    *_words("""and every total all altogether overall combined together apiece left remaining remain needed
    now today old long tall high wide deep exactly daily weekly monthly yearly annually"""),
}
# What is often counted. A question need not name these.
_THINGS = set(
    _words("""unit item piece thing time way point people person student child children boy girl men women
    friend worker animal dog cat bird fish apple pear orange banana egg pie cake cookie candy slice tea
    water book page pen pencil clip card ticket toy ball marble coin sticker flower tree car shirt t-shirt
    box bag bottle game january february march april june july august september october november december""")
)
_SHORT_WORDS = set(_words("a an at he in it my of on to tv we"))
# These are a part of an answer only where they are asked for, as in "How many fewer?".
_COMPARING = set(
    _words("""more less fewer greater smaller larger bigger higher lower longer shorter older younger taller
    faster slower farther further heavier lighter cheaper earlier later extra additional low small large big
    before after""")
)
# These could negate, bound, hedge or work on the number, so they don't count even if the question has them.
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
    giga mille binary hex octal base best worst tops too off short shy away beneath within around near
    nobody nothing without hardly barely scarcely unlikely doubt guess exceed exceeded exceeding"""),
}
_CHANGING_FORM = re.compile(r"illi?[oaó]n|illiard|n't$|(?:teen|tie|hundred|thousand)ths?$")
_WORD = r"[A-Za-zÀ-ÖØ-öø-ÿ]+(?:['-][A-Za-z]+)*"
_FILLER = re.compile(r"(?:\b(?:exactly|about|approximately|only|just|a total of|equal to) )+$")
_AFTER = re.compile(rf"""(?:, |[ /]| / )?(°[CF]\b|[$¢€£¥₹%°"']|{_WORD})(\^[23](?!\d))?""")
_PHRASES = tuple(
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\bper cent\b", "percent"),
        (r"\b([ap])\.m\b\.?", r"\1m"),
        (r"\bleft ?over\b", "left"),
        (r" (?:is|are|was|were|will be)(?= (?:left|needed|remaining|now|in|on)\b)", ""),
        (r"^ more(?= [a-z]+s\b)", ""),
    )
)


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


def words_of(question: str, gold: str = "") -> set[str]:
    """The words of a question and its gold that an answer may repeat."""
    asked = set(re.findall(_WORD, f"{asking_part(question)} {gold}".lower()))
    words = asked | (set(re.findall(_WORD, question.lower())) - _COMPARING)
    return {form for word in words if not _changes_a_number(word) for form in _forms(word)}


def is_label(text: str, given: Set[str]) -> bool:
    """Whether this only names a quantity, as `x` and `Total cost` do. `given` comes from `words_of`."""
    words = [word.rstrip(",:") for word in text.lower().split()]
    return all(re.fullmatch("[a-z]", word) or word in _LEAD_INS or _is_named(word, given) for word in words)


def leads_to_a_number(text: str, given: Set[str]) -> bool:
    """Whether a number after these words is stated outright, as it is after `She sold` or `Total:`."""
    # The subject of "Tom has" is a name. Only where there is no question may it be any name.
    name = re.fullmatch(r"([A-Z][a-z]+) ([a-z]+) ", text)
    if name and not given and name[2] in _VERBS and not _changes_a_number(name[1].lower()):
        return True
    text = _FILLER.sub("", text.lower())
    if not text:
        return True
    states = text.rstrip().endswith(":") or (text[-1] == " " and _last(text) in _STATING)
    return states and is_label(text, given)


def units_after(text: str, given: Set[str]) -> list[str] | None:
    """The units among the words that follow a number. None if they do more than say what is counted."""
    for pattern, plain in _PHRASES:
        text = pattern.sub(plain, text)
    units: list[str] = []
    position, power, previous = 0, "", ""
    while position < len(text):
        if not (found := _AFTER.match(text, position)):
            return None
        position, word = found.end(), found[1]
        lower = word.lower()
        if named := units_named(word, found[2] or power):
            units += named
        elif (
            not (lower in _HARMLESS or lower in POWERS or _is_named(lower, given))
            # A verdict on the number, as in "5 is low", is no noun phrase.
            or lower in _BEING
            # "5 times the price" is a product, and "5 times a day" is not.
            or (previous == "times" and lower not in ("a", "per", "each", "every", "in"))
            or (found[2] and not lower.startswith("unit"))
            or (len(word) < 3 and lower not in _SHORT_WORDS and lower not in POWERS)
            # `5a` is algebra, and `5 a day` is not.
            or (len(word) == 1 and position == len(text))
        ):
            return None
        # "April and May" is a name, where "and more" or "and change" adds to the number.
        if previous in ("and", "point") and not word[0].isupper():
            return None
        power, previous = POWERS.get(lower, ""), lower
    return None if previous == "and" else units


def _last(text: str) -> str:
    return text.split()[-1].rstrip(",") if text.strip() else ""


def _forms(word: str) -> set[str]:
    """The word, and what its singular may be."""
    word = word.removesuffix("'s")
    if not word.endswith("s") or word.endswith("ss"):
        return {word}
    return {word, word[:-1], re.sub("(?<=[hosxz])es$", "", word), re.sub("ies$", "y", word)}


def _is_named(word: str, given: Set[str]) -> bool:
    return not _changes_a_number(word) and any(form in given or form in _THINGS for form in _forms(word))


def _changes_a_number(word: str) -> bool:
    return any(
        part in _CHANGING or part.removesuffix("s") in _CHANGING or _CHANGING_FORM.search(part)
        for part in word.split("-")
    )
