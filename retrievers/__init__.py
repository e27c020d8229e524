"""Text in, ranked ids out, for tools and passages alike. Only a dense retriever imports torch."""

from reflectgym.retrievers.base import Hit, Retriever, RetrieverSettings
from reflectgym.retrievers.build import build_retriever
from reflectgym.retrievers.text import tool_text

__all__ = ["Hit", "Retriever", "RetrieverSettings", "build_retriever", "tool_text"]
