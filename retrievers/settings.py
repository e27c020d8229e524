"""Which retriever to build."""

from dataclasses import dataclass

from reflectgym.errors import check_choice, check_range

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class RetrieverSettings:
    name: str = "bm25"  # bm25, dense, fused, or package.module:factory
    model: str = DEFAULT_ENCODER  # an encoder's name or folder, or the run folder of a trained retriever
    subquestions: bool = False  # also search for each part of a request, and merge the results
    dense_weight: float = 0.75  # the dense share of a fused score
    index: str = "auto"  # exact, approximate, or auto to choose by the size of the pool

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        if ":" not in self.name:
            check_choice("retriever.name", self.name, ("bm25", "dense", "fused", "package.module:factory"))
        check_choice("retriever.index", self.index, ("auto", "exact", "approximate"))
        check_range("retriever.dense_weight", self.dense_weight, 0, 1)
