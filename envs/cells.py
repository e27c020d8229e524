"""What a cell of the user's data holds: text as it was written, or a list that was saved as text."""

import ast
import json
import re
import warnings
from datetime import date
from decimal import Decimal
from typing import Any, Self

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = re.compile(rf"np\.\w+\((?:{_QUOTED}|[-+.\w]+)\)|{_QUOTED}|[-+]?\.?\d[-+.\w]*+", re.DOTALL)
# NumPy prints an array with no commas, which Python would read as one long string.
_FLAT_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})\s*+,?\s*+)*+\]", re.DOTALL)
_OF_TEXTS = re.compile(r"""\[\s*(?:np\.str_\()?['"]""")


class WrittenFloat(float):
    """A JSON number that remembers its spelling: `1.10` is that text as an answer, and 1.1 as an argument."""

    written: str

    @classmethod
    def parse(cls, written: str) -> Self:
        number = cls(written)
        number.written = written
        return number


def is_blank(value: Any) -> bool:
    """Whether a cell is missing, or holds only white space."""
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any, name: str) -> str:
    """One piece of text. A ValueError says why the cell of the column `name` is none."""
    if is_blank(value):
        raise ValueError(f"its {name} is empty. Fill it in, or remove the row.")
    if isinstance(value, WrittenFloat):
        return value.written
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, str | int | Decimal | date):
        return str(value).strip()
    if isinstance(value, float):
        hint = ", or set env.match=number" if name == "answer" else ""
        raise ValueError(
            f"its {name} is the float {value}, which has lost its spelling. Store it as text{hint}."
        )
    raise ValueError(f"its {name} is {value!r:.40}. Write it as one piece of text.")


def is_list_of_texts(value: Any) -> bool:
    """Whether a cell is text that starts as a saved list of strings does."""
    return isinstance(value, str) and bool(_OF_TEXTS.match(value.lstrip())) and value.rstrip().endswith("]")


def structure(value: Any, name: str) -> Any:
    """The list or object that JSON, pandas or NumPy saved as this text. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        if _FLAT_LIST.fullmatch(text):
            return [_item(written) for written in _ITEM.findall(text)]
        if re.match(r"""\[\s*(?:np\.str_\(|['"{\[])|\{\s*['"]""", text) and text.endswith(("]", "}")):
            return _literal(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            f"its {name} starts as a list, but is none: {text!r:.60}. Write it as JSON."
        ) from None
    return value


def _item(written: str) -> str:
    written = written.partition("(")[2][:-1] if written.startswith("np.") else written
    return _literal(written) if written[0] in "'\"" else written


def _literal(text: str) -> Any:
    try:
        return json.loads(text, parse_float=WrittenFloat.parse)
    except json.JSONDecodeError:
        # Python warns of an escape that it doesn't know, such as LaTeX's \sqrt, and keeps it as written.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(re.sub(r"\}\s*\n\s*\{", "}, {", text), mode="eval")
    if any(isinstance(node, ast.Constant) and node.value is ... for node in ast.walk(tree)):
        raise ValueError("it was cut short when it was printed")
    return ast.literal_eval(tree)
