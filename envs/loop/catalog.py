"""The tools that all episodes share, and the indexes that search them."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reflectgym.envs.loop.toolbox import FIND_TOOLS
from reflectgym.errors import InputError
from reflectgym.retrievers import Retriever, RetrieverSettings, build_retriever, tool_text
from reflectgym.tools.tool import Tool


@dataclass(frozen=True)
class Catalog:
    """The tools on offer. No episode changes it, so any number of episodes can use one at once."""

    shared: Mapping[str, Tool] = field(default_factory=dict)
    """The tools that have no state, by name."""
    only: Collection[str] | None = None
    """The names of the tools on offer, where a policy chose them."""
    added: Mapping[str, Tool] = field(default_factory=dict)
    """The tools that a policy brought, which are not the environment's own."""
    _indexes: dict[tuple[tuple[str, str], ...], Retriever] = field(default_factory=dict, init=False)

    def with_shared(self, tools: Iterable[Tool]) -> "Catalog":
        """The same choice of tools, made from other shared ones."""
        return replace(self, shared=self._offered({**self.added, **by_name(tools)}.values()))

    def narrowed(self, names: Collection[str], added: Mapping[str, Tool]) -> "Catalog":
        """A catalog that offers only the named tools, among which `added` are new."""
        shared = {name: tool for name, tool in {**self.shared, **added}.items() if name in names}
        return Catalog(shared, names, {**self.added, **added})

    def open(
        self, episode_tools: Iterable[Tool], k: int, retriever: RetrieverSettings
    ) -> tuple[Mapping[str, Tool], Retriever | None]:
        """One episode's pool of tools, and its index if the pool has more than `k`."""
        own = self._offered(episode_tools)
        if clash := next((name for name in own if name in self.shared), None):
            raise InputError(f"Two tools are named {clash}. Rename one.")
        pool = self.pool_with(own)
        if len(own) + len(self.shared) <= k:
            return pool, None
        key = tuple((name, tool_text(tool.spec)) for name, tool in own.items())
        if key not in self._indexes:
            if FIND_TOOLS.name in pool:
                raise InputError(f"{FIND_TOOLS.name} is the name of the tool search. Rename your tool.")
            texts = {name: tool_text(tool.spec) for name, tool in pool.items()}
            self._indexes[key] = build_retriever(retriever, texts)
        return pool, self._indexes[key]

    def pool_with(self, own: dict[str, Tool]) -> Mapping[str, Tool]:
        """A view of an episode's own tools and the shared ones, which may be too many to copy."""
        return ChainMap(own, self.shared)  # type: ignore[arg-type]

    def describe_retriever(self) -> dict[str, Any] | None:
        """The retriever of tools, or None if no episode has needed one."""
        return next((index.describe() for index in self._indexes.values()), None)

    def _offered(self, tools: Iterable[Tool]) -> dict[str, Tool]:
        return by_name(tool for tool in tools if self.only is None or tool.spec.name in self.only)


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Tools by their names, which must differ."""
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.spec.name, tool) is not tool:
            raise InputError(f"Two tools are named {tool.spec.name}. Rename one.")
    return named
