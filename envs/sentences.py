"""Joining a paragraph's sentences, whether or not they bring their own spaces."""

import re
from collections.abc import Sequence
from itertools import pairwise

_ENDS_A_SENTENCE = re.compile(r"""(?:\w\w|\w[)"”])[.!?]["”]?$""")
_STARTS_A_SENTENCE = re.compile(r"[A-Z][a-z]|[AI] ")
_CLOSES = re.compile(r"""[,;:!?)\]”]|[."'](?!\w)""")
_OPENS = re.compile(r"""(?:[(\[“]|\s")$""")


def join_sentences(sentences: Sequence[str]) -> str:
    """HotpotQA leads each sentence with its space, and 2WikiMultiHopQA doesn't."""
    if isinstance(sentences, str):
        return sentences
    parts = [sentence for sentence in sentences if sentence]
    tight = [not (before[-1].isspace() or after[0].isspace()) for before, after in pairwise(parts)]
    brings_spaces = not all(tight)
    joined = parts[:1]
    for (before, after), touches in zip(pairwise(parts), tight, strict=True):
        joined.append(f" {after}" if touches and _lacks_a_space(before[-5:], after, brings_spaces) else after)
    return "".join(joined)


def _lacks_a_space(before: str, after: str, brings_spaces: bool) -> bool:
    """Where the others bring theirs, a cut with none is mostly inside a sentence, as in `.|ZIP`."""
    if brings_spaces:
        return bool(_ENDS_A_SENTENCE.search(before) and _STARTS_A_SENTENCE.match(after))
    return not _CLOSES.match(after) and not _OPENS.search(before)
