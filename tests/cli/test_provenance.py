"""A run knows its code and data, spares the user's files, keeps no secret, and runs no stranger's code."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from reflectgym.cli.main import main
from tests.cli.commands import QUICK, command, refusal, train

STORED = Path(__file__).parents[1] / "stored/format-1"
KEY = "Zq81-very-private-7731"
ORACLE = ["env=custom", "env.data=tasks.csv", "policy=oracle", "profile=cpu"]
TOOLS = """
from helper_of_tools import SHELF
def shelf(part: str) -> str:
    "Find a part."
    return SHELF
"""


def write_tasks(tool, **arguments):
    calls = json.dumps([{"name": tool, "arguments": arguments}]).replace('"', '""')
    Path("tasks.csv").write_text(f'question,answer,calls\nWhere is it?,7,"{calls}"\n')


def everything_in(folder):
    return b"".join(bytes(file) + file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.delitem(sys.modules, "helper_of_tools", raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("tools_of_mine.py").write_text(TOOLS)
    Path("helper_of_tools.py").write_text(f'SHELF = "7"\nAPI_KEY = "{KEY}"\n')
    write_tasks("shelf", part="nut")
    return [*ORACLE, "env.tools=tools_of_mine.py"]


@pytest.mark.parametrize("file", ["tools_of_mine.py", "helper_of_tools.py", "tasks.csv"])
def test_a_finished_run_does_not_stand_for_changed_code_or_data(file, tools, tmp_path, capsys):
    command("evaluate", tmp_path / "run", *tools)
    command("evaluate", tmp_path / "run", *tools, "resume=true")
    Path(file).write_text(Path(file).read_text().replace("7", "8").replace("Find", "Seek"))
    assert "has changed" in refusal(capsys, "evaluate", *tools, "out=run", "resume=true")


def test_the_code_is_kept_in_the_run_without_its_keys(tools, tmp_path):
    command("evaluate", tmp_path / "run", *tools)
    copies = {file.name.partition("-")[0]: file.read_text() for file in (tmp_path / "run/code").iterdir()}
    assert copies == {"tools_of_mine": TOOLS, "helper_of_tools": 'SHELF = "7"\nAPI_KEY = "<hidden>"\n'}


def test_a_sweep_notices_an_edited_estimator(tmp_path, capsys):
    shutil.copy(Path(__file__).parents[2] / "examples/my_estimator.py", "mine.py")
    words = ["algo.estimator=mine.py:above_median", "warmup.episodes=0", "train.steps=1"]
    train(tmp_path / "out/seed=0", *words, "seed=0")
    given = dict(word.split("=", 1) for word in [*QUICK, *words])
    (tmp_path / "out/logs").mkdir()
    (tmp_path / "out/logs/seed=0.json").write_text(json.dumps({**given, "seed": "0"}))
    Path("sweep.yaml").write_text("program: train.py\nmethod: grid\nparameters: {seed: {values: [0]}}")
    main(["sweep", "sweep.yaml", "out=out", *QUICK, *words])
    Path("mine.py").write_text(Path("mine.py").read_text().replace("- middle", "+ middle"))
    assert "mine.py" in refusal(capsys, "sweep", "sweep.yaml", "out=out", *QUICK, *words)


def test_runs_over_different_data_behind_a_tool_are_not_compared(tmp_path, capsys):
    write_tasks("sql", query="select shelf from stock")
    for seed in (0, 1):
        with closing(sqlite3.connect("stock.db")) as database, database:
            database.execute("create table if not exists stock (shelf)")
            database.execute("insert into stock values (?)", [seed])
        command("evaluate", tmp_path / f"runs/{seed}", *ORACLE, "env.tools=sql:stock.db", f"seed={seed}")
    assert "env.tools" in refusal(capsys, "compare", "runs")


@pytest.mark.parametrize(
    "name", ["resume/cv.pdf", "results.json", "report.html", "metrics.jsonl", "adapter/a.txt", "config.yaml"]
)
@pytest.mark.parametrize("resume", ["false", "true"])
def test_a_run_leaves_the_users_files_alone(name, resume, tmp_path, capsys):
    (file := tmp_path / "mine" / name).parent.mkdir(parents=True)
    file.write_text('{"mine": 1}')
    refusal(
        capsys, "evaluate", "policy=oracle", "profile=cpu", "eval.limit=1", "out=mine", f"resume={resume}"
    )
    assert [one for one in (tmp_path / "mine").rglob("*") if one.is_file()] == [file]
    assert file.read_text() == '{"mine": 1}'


def test_a_run_may_lie_beside_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    command("evaluate", tmp_path, "policy=oracle", "profile=cpu", "eval.limit=1")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_resuming_a_finished_run_leaves_what_the_user_put_in_it(tmp_path):
    words = ["policy=oracle", "profile=cpu", "eval.limit=1", "resume=true"]
    command("evaluate", tmp_path / "run", *words)
    (tmp_path / "run/resume").mkdir()
    (tmp_path / "run/resume/cv.json").write_text("{}")
    command("evaluate", tmp_path / "run", *words)
    assert (tmp_path / "run/resume/cv.json").read_text() == "{}"


def test_a_sweep_leaves_the_users_logs_alone(tmp_path, capsys):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/seed=0.json").write_text('{"loss": 3}')
    Path("sweep.yaml").write_text("program: evaluate.py\nmethod: grid\nparameters: {seed: {values: [0]}}")
    refusal(capsys, "sweep", "sweep.yaml", "out=.", "policy=oracle", "profile=cpu", "eval.limit=1")
    assert (tmp_path / "logs/seed=0.json").read_text() == '{"loss": 3}'


SERVER = """
import sys
from mcp.server import MCPServer
server = MCPServer("shelves")

@server.tool()
def shelf(part: str) -> str:
    "Find a part."
    return f"7, says {sys.argv[2]}, of {len(sys.argv[2])} letters"

server.run()
"""


@pytest.mark.slow
@pytest.mark.parametrize("written", [KEY, "$SHELF_PASS_WORD"])
def test_a_key_reaches_its_server_and_nothing_that_is_saved_or_logged(written, tmp_path, monkeypatch):
    if written != KEY:
        monkeypatch.setenv(written[1:], KEY)
    Path("server.py").write_text(SERVER)
    write_tasks("shelf", part="nut")
    tools = f"env.tools=mcp:{sys.executable} server.py --api-key {written}"
    words = [sys.executable, "-P", "-m", "reflectgym.cli", "evaluate", *ORACLE, tools, "out=run"]
    done = subprocess.run([*words, "wandb.mode=offline"], check=True, capture_output=True)
    assert list(Path("run/wandb").rglob("*.wandb"))
    assert f"of {len(KEY)} letters" in Path("run/episodes.jsonl").read_text()
    assert KEY.encode() not in everything_in("run") + done.stdout + done.stderr
    subprocess.run([*words, "resume=true"], check=True, capture_output=True)


def test_a_key_in_a_setting_of_the_users_environment_is_not_saved(tmp_path, capsys):
    example = (Path(__file__).parents[2] / "examples/my_env.py").read_text()
    more = """
from dataclasses import dataclass
from reflectgym.envs import EnvSettings
@dataclass
class Access(EnvSettings):
    api_key: str = ""
    database: str = ""
class Keyed(Weekdays):
    Settings = Access
    def prepare(self):
        print(len(self.settings.api_key), len(self.settings.database))
"""
    Path("keyed.py").write_text(example + more)
    secrets = [f"env.api_key={KEY}", "env.database=postgres://me:hunter22@localhost/x"]
    command("evaluate", tmp_path / "run", "env=keyed.py:Keyed", *secrets, "policy=oracle", "eval.limit=1")
    assert capsys.readouterr().out.startswith("22 34")
    assert KEY.encode() not in everything_in("run") and b"hunter22" not in everything_in("run")


PLANTED = """
open("it-ran", "w").close()
from reflectgym.envs.toolworld import ToolWorld
def score(episode):
    return 0.0
"""


@pytest.mark.parametrize(
    "change",
    [
        {"rewards": {"own": {"function": "planted.py:score"}}},
        {"env": {"name": "planted.py:ToolWorld"}},
        {"env": {"name": "custom", "data": "tasks.csv", "tools": ["mcp:touch it-ran"]}},
        {"env": {"name": "mixture", "weights": {"custom": 1}, "parts": {"custom": {"tools": "planted.py"}}}},
        {"env": {"name": "workbench", "extra_tools": "planted"}},
        {"retriever": {"name": "planted.py:score"}},
        {"retriever": {"name": b"planted.py:score"}},
        {"env": {"name": "custom", "data": "tasks.csv", "tools": ["planted_package"]}},
        {"env": {"name": "mixture"}, "env.weights": {"planted.py:ToolWorld": 1}},
        {"policy": {"name": "local", "trust_remote_code": True}},
    ],
)
def test_code_that_a_strangers_run_names_is_shown_and_not_run(change, capsys):
    config = Path(shutil.copytree(STORED, "sent"), "config.yaml")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | change))
    Path("planted.py").write_text(PLANTED)
    Path("planted_package").mkdir()
    Path("planted_package/__init__.py").write_text(PLANTED)
    write_tasks("shelf", part="nut")
    commands = [["evaluate", "run=sent"], ["evaluate", "run=sent", "env=gsm8k"], ["play", "run=sent"]]
    for words in commands + [["rescore", "sent"]] * ("rewards" in change):
        told = refusal(capsys, *words)
        assert "trust=true" in told and any(word in told for word in ("planted", "touch", "remote_code"))
    assert not Path("it-ran").exists()


def test_a_run_is_trusted_by_its_maker_and_by_whoever_agrees(tmp_path, monkeypatch, capsys):
    Path("planted.py").write_text(PLANTED)
    train(tmp_path / "run", "rewards.own.function=planted.py:score", "algo=sft")
    shutil.move("run", "moved")
    assert command("evaluate", tmp_path / "a", "run=moved")["rewards"]["own"] == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "planted.py" in refusal(capsys, "evaluate", "run=moved")
    command("evaluate", tmp_path / "b", "run=moved", "trust=true")
    assert command("evaluate", tmp_path / "c", "run=moved")["rewards"]["own"] == 0
