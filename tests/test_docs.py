"""The manual's commands and snippets run at a tiny size, its links work, and its reference is whole."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import reflectgym
from reflectgym.cli import serve
from reflectgym.cli.main import COMMANDS, main
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import ALGO_SETTINGS, load_config
from reflectgym.integrations.openenv.settings import ServeSettings
from reflectgym.policies.agents.brief import read_brief
from reflectgym.registry import ENVIRONMENTS
from reflectgym.settings import by_key
from tests.cli.test_autoact import meta_agent
from tests.envs.bfcl_wheel import write_wheel
from tests.envs.qa_data import write_qa
from tests.envs.suite_data import write_bfcl
from tests.envs.test_wikipedia import LINES, server  # noqa: F401
from tests.helpers import write_hotpot
from tests.models import save_random_model
from tests.retrievers.tiny import TOOLS, hinted_data, save_tiny_encoder
from tests.scripted_models import chat_server

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
COMMAND = re.compile(r"^(?:python (train|evaluate)\.py|reflectgym (\w+))(.*)", re.MULTILINE)
PLAYING = [
    "profile=cpu",
    "policy.max_action_tokens=4",
    "policy.draft_tokens=0",
    "eval.limit=2",
    "env.max_steps=2",
]
TRAINING = ["warmup.episodes=2", "train.steps=1", "train.tasks_per_step=1", "train.group_size=2"]
SYNTHESIS = ["algo.questions=6", "algo.epochs=1"]
TUTORIAL = "docs/tutorial.md"  # tests/test_tutorial.py runs it at its full size
ADAPTERS = "docs/how-to/other-trainers.md"  # tests/integrations/ runs its snippets, each with its library
GENERATED = runpy.run_path(str(ROOT / "docs/scripts/generate.py"))["GENERATED"]


def blocks(page, language=""):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [text for its_language, text in fenced if its_language == language]


def commands(page):
    found = (match for text in blocks(page) for match in COMMAND.finditer(text))
    return [
        [match[1] or match[2], *shlex.split(match[3].partition(" > ")[0], comments=True)] for match in found
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("smollm2-135m-instruct"))  # for the small budget


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A working folder with the files that the docs name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REFLECTGYM_DATA", str(write_hotpot(tmp_path / "data/hotpotqa").parent))
    monkeypatch.setattr("builtins.input", lambda *_: "<answer>no</answer>")
    write_bfcl(tmp_path / "data/bfcl")
    write_qa(tmp_path / "data/qa")
    write_wheel(tmp_path / "data/bfcl_multi_turn")
    for folder in ("examples", "sweeps"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    shutil.copy(ROOT / "examples/my_tools.py", tmp_path)
    shutil.copy(ROOT / "examples/stock.csv", tmp_path / "questions.csv")
    queries = hinted_data().queries
    tool = json.dumps({"name": "convert", "description": "Convert a currency.", "parameters": {}})
    files = {
        "wiki-18.jsonl": LINES,
        "handbook/hinges.md": "Hinges are kept on the top shelf.",
        "data/gsm8k/train.jsonl": [
            {"question": f"{n}+1?", "answer": f"<<{n}+1={n + 1}>>\n#### {n + 1}"} for n in range(20)
        ],
        "data/gsm8k/test.jsonl": [{"question": "2*3?", "answer": "#### 6"}],
        **dict.fromkeys(["petstore.yaml", "servers/one.json", "pool.jsonl"], tool),
        "toollens/corpus.jsonl": [{"_id": name, "text": text} for name, text in TOOLS.items()],
        "toollens/queries.jsonl": [{"_id": q.id, "text": q.text} for part in queries.values() for q in part],
    }
    for split, part in queries.items():
        rows = [f"{query.id}\t{query.gold[0]}\t1" for query in part]
        files[f"toollens/qrels/{split}.tsv"] = "\n".join(["query-id\tcorpus-id\tscore", *rows])
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    Path("stabletoolbench").symlink_to("toollens")
    save_tiny_encoder(tmp_path / "encoder")


def shrunk(words, model, url):
    """Later settings win over the command's own."""
    name, line = words[0], " ".join(words)
    served = [f"endpoint.url={url}", "endpoint.model=scripted"]
    if name in ("play", "compare", "report", "rescore", "ask", "export", "config"):
        return words
    if name == "tools":
        return words + ["retriever.model=encoder"] * ("retriever=" in line)
    small = ["env.train_tasks=20"] * ("env=toolworld" in line) + ["env.tools=20"] * ("env.tools=5000" in line)
    words = [*words, *small, "wandb.mode=disabled"]
    if "algo=retriever" in line:
        codes = ["algo.codes=2"] * any(word.startswith("algo.generative_weight=") for word in words)
        return [*words, "model=encoder", "algo.epochs=1", "algo.min_steps=2", *codes]
    if "task=retrieval" in line or " run=" in line:
        return words + ["eval.limit=2"] * (" run=" in line) + ["train.steps=1"] * (name == "train")
    words += PLAYING + [f"model={model}"] * (
        not re.search("policy=oracle|model=tiny|endpoint.url.*", line) or "algo=" in line
    )
    if "algo=fireact" in line:
        return words + SYNTHESIS + served
    if "algo=autoact" in line or name == "table":
        return [
            *words,
            *SYNTHESIS,
            *served,
            "algo.meta_agent=endpoint",
            "algo.grounded=false",
            "eval.split=dev",
        ]
    return words + TRAINING * (name != "evaluate") + ["count=1"] * (name == "sweep")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_run(page, desk, model, server, capsys):  # noqa: F811
    with chat_server(meta_agent) as (url, _):
        stand_ins = {"NAME": str(model), "STRONGER": "endpoint", "http://localhost:8000/v1": url}
        stand_ins["http://localhost:8000/retrieve"] = server[0]
        for words in commands(page):
            if {"train.vllm=server", "policy.engine=vllm"} & set(words):
                # tests/trainers/test_vllm.py runs these.
                assert load_config(parse_arguments(words[1:])).policy.engine == "vllm"
                continue
            if words[0] == "serve":
                config, settings = serve.read_arguments(words[1:])  # tests/integrations/ starts the server
                assert serve.served_env(config, settings.split).tasks
                continue
            parts = (word.rpartition("=") for word in words)
            words = [key + equals + stand_ins.get(value, value) for key, equals, value in parts]
            try:
                main(shrunk(words, model, url))
            except SystemExit:
                # A policy that is trained so little may not answer, but its episode must have been played.
                assert words[0] == "ask" and "The policy gave no answer" in capsys.readouterr().err
            else:
                assert capsys.readouterr().out or "-m" in words


def pages_with_snippets():
    for page in PAGES:
        if page not in (TUTORIAL, ADAPTERS) and (code := "".join(blocks(page, "python"))):
            runs = re.search(r"reflectgym\.(train|evaluate)\(", code)
            yield pytest.param(page, marks=[pytest.mark.slow] if runs else [])


def at_a_tiny_size(function, words):
    """Dotted keywords that come later win over the snippet's own."""
    return lambda **settings: function(**settings, **parse_arguments([*words, "wandb.mode=disabled"]))


@pytest.mark.parametrize("page", list(pages_with_snippets()))
def test_a_pages_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reflectgym, "train", at_a_tiny_size(reflectgym.train, PLAYING + TRAINING))
    monkeypatch.setattr(reflectgym, "evaluate", at_a_tiny_size(reflectgym.evaluate, []))
    names = {"__name__": "__main__"}
    for text in blocks(page, "python"):
        exec(compile(text, page, "exec"), names)
        if (run := names.get("run")) and run.config["policy"]["name"] == "oracle":
            assert run.metrics["success"] == 1
    assert names.keys() > {"__name__", "__builtins__"}


def test_the_example_of_a_brief_is_read(tmp_path):
    (text,) = blocks("docs/how-to/autoact.md", "yaml")
    (tmp_path / "brief.yaml").write_text(text)
    assert read_brief(tmp_path / "brief.yaml").examples[0].answer == "12"


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_paths_that_contributing_names_exist():
    named = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert named
    assert {path for path in named if not (ROOT / path).exists()} <= {"build/docs", "resume/"}


@pytest.mark.parametrize("path", GENERATED)
def test_a_generated_file_is_current(path):
    assert (ROOT / "docs" / path).read_text() == GENERATED[path](), "Run make docs, and commit the result."


def test_the_reference_describes_every_setting():
    def keys(values, prefix=""):
        for name, value in values.items():
            yield from (
                keys(value, f"{prefix}{name}.") if isinstance(value, dict) and value else [prefix + name]
            )

    choices = [{"env.name": name} for name in ENVIRONMENTS if name != "mixture"]
    choices += [{"algo.name": name} for name in ALGO_SETTINGS if name != "fireact"]
    choices += [{"algo.name": "fireact", "algo.teacher": "stronger"}]
    names = {key for given in choices for key in keys(by_key(load_config({"profile": "cpu", **given})))}
    wanted = {re.sub(r"^rewards\.\w+", "rewards.NAME", name).removesuffix(".name") for name in names}
    page = (ROOT / "docs/reference/settings.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` \|[^|]*\|(.*)\|$", page, re.MULTILINE)
    assert sorted((wanted | {"env.weights", "env.parts"}) - {key for key, _ in rows}) == []
    assert [key for key, description in rows if not description.strip()] == []


def test_the_reference_has_each_setting_of_the_server():
    page = (ROOT / "docs/reference/commands.md").read_text()
    for name, default in by_key(ServeSettings()).items():
        (row,) = re.findall(rf"^\|[^|]*`serve\.{name}`[^|]*\|([^|]*)", page, re.MULTILINE)
        assert (default if isinstance(default, str) else f"{default:.0f}") in row.replace(",", "")


def test_the_reference_has_every_command_and_public_name():
    text = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    assert [name for name in COMMANDS if not re.search(rf"^\| `{name}\b", text, re.MULTILINE)] == []
    assert [name for name in reflectgym.__all__ if f"::: reflectgym.{name}\n" not in text] == []
