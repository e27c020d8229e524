"""The docs' commands and snippets run, at a tiny size, and their links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from reflectgym.cli.main import main
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.policies.agents.brief import read_brief
from tests.cli.test_autoact import meta_agent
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
    if name in ("play", "compare", "report", "rescore"):
        return words
    if name == "tools":
        return words + ["retriever.model=encoder"] * ("retriever=" in line)
    small = ["env.train_tasks=20"] * ("env=toolworld" in line) + ["env.tools=20"] * ("env.tools=5000" in line)
    words = [*words, *small, "wandb.mode=disabled"]
    if "algo=retriever" in line:
        return [*words, "model=encoder", "algo.epochs=1", "algo.min_steps=2", "algo.codes=2"]
    if "task=retrieval" in line or " run=" in line:
        return words + ["eval.limit=2"] * (" run=" in line)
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
            if any(word.startswith("train.vllm=") for word in words):
                assert load_config(
                    parse_arguments(words[1:])
                ).train.vllm  # tests/trainers/test_vllm.py runs it
                continue
            parts = (word.rpartition("=") for word in words)
            main(
                shrunk(
                    [key + equals + stand_ins.get(value, value) for key, equals, value in parts], model, url
                )
            )
            assert capsys.readouterr().out or "-m" in words


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_snippets_run(page):
    names = {}
    for text in blocks(page, "python"):
        exec(compile(text, page, "exec"), names)
    assert names.keys() > {"__builtins__"}


def test_the_example_of_a_brief_is_read(tmp_path):
    (text,) = blocks("docs/autoact.md", "yaml")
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
