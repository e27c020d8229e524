"""Tool documents in the formats that users have, read into one form."""

from reflectgym.tools.documents.functions import tool_from_function
from reflectgym.tools.documents.reading import parse_tools, read_tools

__all__ = ["parse_tools", "read_tools", "tool_from_function"]
