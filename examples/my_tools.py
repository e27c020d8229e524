"""A tool is a typed function. Its docstring is what the policy reads.

python evaluate.py env=custom env.data=examples/stock.csv env.tools=examples/my_tools.py policy=oracle
"""

from reflectgym import ToolError

_SHELVES = {"hinge": "007", "bracket": "112", "washer": "040", "rivet": "203"}


def find_shelf(part: str) -> str:
    """Give the number of the shelf that holds a part.

    Args:
        part: Its name, in the singular.
    """
    if part.lower() not in _SHELVES:
        raise ToolError(f"We don't stock {part}. We have: {', '.join(_SHELVES)}.")
    return _SHELVES[part.lower()]
