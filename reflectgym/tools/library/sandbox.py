"""A model's Python, run by Monty: an interpreter in a process of its own, with no files or network."""

import ast
import sys

from reflectgym.errors import ToolError
from reflectgym.plugins import import_extra
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool

MAX_CODE_CHARS = 20_000
MAX_OUTPUT_CHARS = 10_000
MAX_PRINTED_BYTES = 2**20
MAX_MEMORY_BYTES = 128 * 2**20
WALL_SECONDS = 25


def python_tool(*, seconds: float = 3.0) -> Tool:
    """A tool that runs a program in the sandbox, for at most `seconds`."""
    monty = import_extra("pydantic_monty", "sandbox")
    limits = {"max_feed_duration_secs": seconds, "max_memory": MAX_MEMORY_BYTES}
    # On the processor's clock, a busy machine doesn't change which programs finish. Only Linux offers it.
    clock = "cpu" if sys.platform == "linux" else "wall"

    def python(code: str) -> str:
        """Run Python, and get what it prints and its last expression. No files, network or saved variables.

        Args:
            code: The program. It can import math, re, json and datetime.
        """
        if len(code) > MAX_CODE_CHARS:
            raise ToolError(f"The code is over {MAX_CODE_CHARS:,} characters. Shorten it.")
        program, printed = _ending_in_text(code), monty.CollectString(MAX_PRINTED_BYTES)
        try:
            # A process for each call: calls share nothing, and nothing is left to close or to survive a fork.
            with (
                monty.Monty(max_processes=1, execution_clock=clock, request_timeout=WALL_SECONDS) as pool,
                pool.checkout(
                    limits=limits, os_policy={"sleep": "zero", "random_start": {"seed": 0}}
                ) as session,
            ):
                shown = session.feed_run(program, print_callback=printed) or ""
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ToolError(_clip(error.display("type-msg"))) from None
        except monty.MontyCrashedError as error:
            resource = "time" if error.timed_out else "memory"
            raise ToolError(f"The program ran out of {resource}. Make it do less.") from None
        return _clip((printed.output + shown).rstrip()) or "The program printed nothing."

    return tool_from_function(python)


def _ending_in_text(code: str) -> str:
    """The program, made to give its last expression's repr, which can be huge and so needs the limits."""
    try:
        program = ast.parse(code)
        if not (program.body and isinstance(last := program.body.pop(), ast.Expr)):
            return code
        ending = f"_last = ({ast.unparse(last)})\nNone if _last is None else f'{{_last!r}}'"
        return f"{ast.unparse(program)}\n{ending}"
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ToolError(f"SyntaxError: {error}") from None


def _clip(text: str) -> str:
    if len(text) <= MAX_OUTPUT_CHARS:
        return text
    return f"{text[:MAX_OUTPUT_CHARS]}\n(Cut at {MAX_OUTPUT_CHARS:,} characters.)"
