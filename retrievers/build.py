"""From settings to a retriever."""

from collections.abc import Mapping

from reflectgym.errors import InputError
from reflectgym.plugins import load_attribute
from reflectgym.retrievers.base import Retriever
from reflectgym.retrievers.bm25 import BM25Retriever
from reflectgym.retrievers.settings import RetrieverSettings


def build_retriever(
    settings: RetrieverSettings, documents: Mapping[str, str], save: bool = True
) -> Retriever:
    """Index `documents`, a mapping from id to text. With `save=False` no cache is written."""
    settings.check()
    if settings.name == "bm25":
        return BM25Retriever(documents, save)
    retriever = load_attribute(settings.name)(settings, documents)
    if not isinstance(retriever, Retriever):
        raise InputError(f"{settings.name} must return a reflectgym.retrievers.Retriever.")
    return retriever
