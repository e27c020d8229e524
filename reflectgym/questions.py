"""The wording of a question, less all that two copies of it may differ in."""

import re
import unicodedata

# Each stands for the marks that people and word processors put in its place.
_LOOK_ALIKES = {"'": "‘’‚‛ʼ′`´", '"': "“”„‟″«»「」『』", "-": "‐‑‒–—―−", ",": "、،", ".": "。।", "?": "¿¡؟"}
_PLAIN_MARKS = str.maketrans({other: mark for mark, others in _LOOK_ALIKES.items() for other in others})
_LETTER = r"[^\W\d_]"
# Quotes, emphasis and asides in a sentence. The brackets of a formula or of code hold other marks.
_WRAPPED = re.compile(r"""(?<!\S)(?:"([^"]*)"|'([^']*)'|\*\*?(\w[\w ]*)\*\*?|\(([\w ]*)\))(?![\w*])""")
# Each branch starts with its mark, which makes the search quick, and then looks at what stands around it.
_PUNCTUATION = re.compile(
    rf"""
      [?;]
    | ,(?!(?<=\d,)\d) | :(?!(?<=\d:)\d)                       # 1,5 and 1:5 are not 15
    | \.(?:(?!\d)|(?<={_LETTER}\.))                           # nor are 1.5 and .15
    | !(?!=)(?<![\d)]!)(?<!\b{_LETTER}!)                      # 5! is a factorial
    | '(?:(?={_LETTER})|(?<=[ ,.?]')|(?<={_LETTER}{{2}}'))    # 5' is a length, and f' a derivative
    | "(?<=[ ,.?]")
    | -(?:(?<={_LETTER}{{2}}-)(?=\w)|(?<=\w-)(?={_LETTER}{{2}}))  # a hyphen, but not a minus
    | -(?<={_LETTER}{{2}}[ ]-)-?(?=[ ]{_LETTER}{{2}})         # a dash between words
    | _(?<=__)                                                # a blank to fill in, of any length
    """,
    re.VERBOSE,
)
_BETWEEN_NUMBERS = re.compile(r" (?<=\d ) *(?=\d)")


def plain_question(text: str) -> str:
    """Equal across case, spacing, Unicode forms and a sentence's punctuation. Signs and operators count."""
    if not text.isascii():
        text = "".join(map(_plain_character, unicodedata.normalize("NFD", text.translate(_PLAIN_MARKS))))
    spaced = " ".join(text.casefold().replace("`", "'").split())
    words = _PUNCTUATION.sub(" ", _WRAPPED.sub(lambda found: found[found.lastindex or 0], spaced))
    return _BETWEEN_NUMBERS.sub("\t", words).replace(" ", "") or spaced


def _plain_character(character: str) -> str:
    if character.isascii():
        return character
    if unicodedata.category(character) == "Cf" or character == "\ufe0f":  # invisible
        return ""
    if unicodedata.decomposition(character).startswith(("<super>", "<sub>", "<fraction>")):
        return character  # 2² is not 22
    return unicodedata.normalize("NFKD", character).translate(_PLAIN_MARKS)
