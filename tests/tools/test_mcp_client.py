import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reflectgym import InputError, ServiceError, ToolError
from reflectgym.tools.sources import load_tools

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
STDIO = f"mcp:{shlex.join(COMMAND)}"


def functions(source, **options):
    return {tool.spec.name: tool.function for tool in load_tools(source, **options)}


def check_calls(source):
    tools = functions(source)
    assert list(tools) == ["greet", "pid", "refuse", "reject", "hang"]  # one a page
    with pytest.raises(ToolError, match="No such city"):
        tools["refuse"]()
    with pytest.raises(ToolError, match="Give a city"):
        tools["reject"]()
    with pytest.raises(TimeoutError):
        functions(source, mcp_seconds=0.1)["hang"]()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: tools["greet"](name=n), "abcd")) == [f"Hello, {n}." for n in "abcd"]
    assert functions(source)["pid"]() == tools["pid"]()
    return tools


def check_death(tools):
    os.kill(json.loads(tools["pid"]())["pid"], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(ServiceError):
            tools["greet"](name="a")


def test_a_server_on_stdio():
    check_death(check_calls(STDIO))
    assert functions(STDIO)["greet"](name="again") == "Hello, again."


def test_a_server_on_http(tmp_path):
    out_of_quota = tmp_path / "out_of_quota"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = f"mcp:http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server = subprocess.Popen(
            [*COMMAND, str(listener.fileno()), out_of_quota], pass_fds=[listener.fileno()]
        )
    try:
        tools = check_calls(source)
        out_of_quota.touch()
        with pytest.raises(ServiceError):
            tools["greet"](name="a")
        out_of_quota.unlink()
        check_death(tools)
    finally:
        server.kill()
        server.wait()


def test_the_child_is_closed_at_exit():
    code = f"from reflectgym.tools.sources import load_tools; print(load_tools({STDIO!r})[1].function())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    with pytest.raises(ProcessLookupError):
        os.kill(json.loads(done.stdout)["pid"], 0)


def test_a_server_that_does_not_start_is_reported(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for server in (tmp_path / "missing", shlex.join([sys.executable, "-c", "pass"]), url):
            with pytest.raises(ServiceError, match="did not start"):
                load_tools(f"mcp:{server}")
    with pytest.raises(InputError, match="mcp:COMMAND"):
        load_tools("mcp:")
