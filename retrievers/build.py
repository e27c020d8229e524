"""From settings to a retriever."""

import inspect
from collections.abc import Mapping
from dataclasses import replace

from reflectgym.errors import InputError
from reflectgym.plugins import load_attribute
from reflectgym.retrievers.base import Retriever, RetrieverSettings
from reflectgym.retrievers.bm25 import BM25Retriever
from reflectgym.retrievers.fused import FusedRetriever
from reflectgym.retrievers.subquestions import SubquestionRetriever


def build_retriever(
    settings: RetrieverSettings, documents: Mapping[str, str], save: bool = True
) -> Retriever:
    """Index some documents.

    Args:
        settings: Which retriever to build.
        documents: The text of each document, by its id.
        save: Whether a large or dense index is kept in the cache.

    Returns:
        A retriever over those documents.

    Raises:
        InputError: The settings, the documents or the encoder can't be used.
    """
    settings = replace(settings)  # this checks fields that were assigned since it was made
    retriever: Retriever
    if settings.name == "bm25":
        retriever = BM25Retriever(documents, save)
    elif settings.name == "dense":
        retriever = _dense(settings, documents, save)
    elif settings.name == "fused":
        dense = _dense(settings, documents, save)
        retriever = FusedRetriever(dense, BM25Retriever(documents, save), settings.dense_weight)
    else:
        retriever = _users_own(settings, documents)
    return SubquestionRetriever(retriever) if settings.subquestions else retriever


def _dense(settings: RetrieverSettings, documents: Mapping[str, str], save: bool) -> Retriever:
    from reflectgym.retrievers.dense import DenseRetriever
    from reflectgym.retrievers.trained import load_encoder

    return DenseRetriever(load_encoder(settings.model), documents, settings.index, save)


def _users_own(settings: RetrieverSettings, documents: Mapping[str, str]) -> Retriever:
    factory = load_attribute(settings.name)
    try:
        inspect.signature(factory).bind(settings, documents)
    except TypeError as error:
        raise InputError(
            f"{settings.name} must be callable as factory(settings, documents): {error}."
        ) from error
    retriever = factory(settings, documents)
    if not isinstance(retriever, Retriever):
        raise InputError(f"{settings.name} must return a reflectgym.retrievers.Retriever.")
    return retriever
