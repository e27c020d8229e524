"""Cutting a text after so many tokens of a model's tokenizer."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from reflectgym.errors import InputError
from reflectgym.io.hub import must_stay_offline, reason


@dataclass(frozen=True)
class TokenLimit:
    """The most tokens in a text. `tokenizer` is a model on the hub, or its folder."""

    tokenizer: str
    tokens: int

    def __post_init__(self) -> None:
        _load(self.tokenizer)  # so that a wrong name fails before any episode

    def __call__(self, text: str) -> str:
        """The start of the text itself. Decoding the ids could respell it, or end in half a character."""
        sound = text.encode(errors="replace").decode()
        offsets = _load(self.tokenizer).encode(sound, add_special_tokens=False).offsets
        return text if len(offsets) <= self.tokens else text[: offsets[self.tokens][0]].rstrip()


@cache
def _load(name: str) -> Any:
    from transformers import AutoTokenizer

    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        options = {"local_files_only": must_stay_offline(source), "trust_remote_code": False}
        backend = AutoTokenizer.from_pretrained(source, **options).backend_tokenizer
        if not backend.encode("a", add_special_tokens=False).ids:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise InputError(
            f"Can't load the tokenizer of {name}, which counts env.result_tokens ({reason(error)}). "
            "Set env.tokenizer= to another model or folder, or env.result_tokens=null."
        ) from error
    backend.no_truncation()
    backend.no_padding()
    return backend
