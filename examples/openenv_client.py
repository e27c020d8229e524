"""Play one episode of a served environment. The client needs OpenEnv, and nothing of reflectgym.

reflectgym serve env=custom env.data=examples/stock.csv env.tools=examples/my_tools.py
python examples/openenv_client.py http://127.0.0.1:8000
"""

import json
import re
import sys

from openenv import GenericEnvClient


def act(observation: str) -> str:
    """A model would write this."""
    if shelf := re.match(r"Result: (\d+)", observation):
        return f'<reflect verdict="useful" next="finish">A shelf.</reflect>Found.<answer>{shelf[1]}</answer>'
    part = re.findall("hinge|bracket|washer|rivet", observation)[-1]
    call = {"name": "find_shelf", "arguments": {"part": part}}
    return f"I look it up.<tool_call>{json.dumps(call)}</tool_call>"


with GenericEnvClient(base_url=sys.argv[1]).sync() as client:
    result = client.reset(seed=0)
    while not result.done:
        result = client.step({"text": act(result.observation["text"])})
        print(f"{result.observation['text']!r}, reward {result.reward:+.2f}")
    print(f"success {result.metadata['metrics']['success']}")
