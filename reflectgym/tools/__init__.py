"""Tools that a policy can call: making them, loading them, and keeping their state to one episode."""

from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.sources import load_tools
from reflectgym.tools.tool import Tool, ToolResult

__all__ = ["Tool", "ToolResult", "load_tools", "tool_from_function"]
