"""From tools to text, and from text to search terms."""

import re
import threading
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import Stemmer

from reflectgym.episode import ToolSpec

TERMS_VERSION = 1  # part of a saved index's key: raise it when `terms` changes
# Lucene's English list.
STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be but by for if in into is it no not of on or such that the their then "
        "there these they this to was will with",
    )
)
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese: a term for each character
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ACCENT_OR_CLITIC = re.compile(r"[\u0300-\u036f]|(?<=\w)['’](?:s|m|d|re|ve|ll)\b")
_stemmer = Stemmer.Stemmer("english", 0)  # its own cache would only repeat that of `_word_terms`
_stemmer_lock = threading.Lock()


def plain_words(name: str) -> str:
    """`getHTTPStatus` and `get_HTTP_status` as `get HTTP Status` and `get HTTP status`."""
    return " ".join(_HUMP.sub(" ", word) for word in re.findall(r"[^\W_]+", name))


def terms(text: str) -> list[str]:
    """Stemmed words without case, accents or stop words."""
    bare = _ACCENT_OR_CLITIC.sub("", unicodedata.normalize("NFKD", text))
    return [term for word in _WORD.findall(bare) for term in _word_terms(word)]


@lru_cache(maxsize=1 << 18)
def _word_terms(word: str) -> tuple[str, ...]:
    # The whole word stays beside its parts, so that "youtube" finds "YouTube".
    forms = [form.casefold() for form in dict.fromkeys([word, *_HUMP.split(word)])]
    with _stemmer_lock:
        return tuple(_stemmer.stemWord(form) for form in forms if form not in STOP_WORDS)


def tool_text(spec: ToolSpec) -> str:
    """The text by which a tool is indexed.

    Args:
        spec: The tool's document.

    Returns:
        Its name, description, parameters and result, in that order, since encoders cut long texts.
    """
    parts = [plain_words(spec.name), spec.description, *_parameter_texts(spec.parameters), spec.returns]
    return ". ".join(text for part in parts if (text := " ".join(part.split()).rstrip(".")))


def _parameter_texts(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    properties = schema.get("properties")
    for name, inner in properties.items() if isinstance(properties, dict) else ():
        description = inner.get("description") if isinstance(inner, dict) else None
        yield plain_words(str(name)) + (f": {description}" if description else "")
        yield from _parameter_texts(inner)
    yield from _parameter_texts(schema.get("items"))
