"""A small environment over any tools, and one call in an episode of it."""

from reflectgym import Task
from reflectgym.envs import ToolEnv
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.sources import load_tools
from tests.helpers import call


def env_of(*sources, **settings):
    """Each source is a function, or what `load_tools` takes."""
    tools = [t for s in sources for t in ([tool_from_function(s)] if callable(s) else load_tools(str(s)))]

    class Small(ToolEnv):
        def load_tasks(self, split):
            return [Task("t", "How many?", ("1",))]

        def shared_tools(self):
            return tools

    return Small(**{"max_steps": 20, "k": 50, **settings})


def begin(env):
    return env.begin(env.tasks[0])


def result_of(session, name, /, **arguments):
    session.step(call(name, **arguments))
    return session.episode.results[-1]


def text_of(session, name, /, **arguments):
    return result_of(session, name, **arguments).text
