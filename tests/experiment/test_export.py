"""An export is checked as its reader would use it: through its card, in a process without reflectgym."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import reflectgym
from reflectgym import InputError
from reflectgym.cli.main import main
from reflectgym.envs import make_env
from reflectgym.evaluation.stored import current_results
from reflectgym.experiment.prompt_forms import PromptForm, prompt_forms
from reflectgym.experiment.tiny import TEMPLATE
from reflectgym.inference.chat import ChatFormat
from reflectgym.policies.agents.baselines.react import react
from reflectgym.storage.run_folder import RunFolder
from reflectgym.tools.documents import read_tools
from tests.cli.commands import command, refusal, train
from tests.models import byte_tokenizer, random_policy

ROOT = Path(__file__).resolve().parents[2]
SECRET = "sk-0123456789abcdefghij"
# It runs each card's snippet, and prints the prompt, its ids and the first action for each question.
READER = """
import json, os, re, sys
sys.modules["reflectgym"] = None
found = []
for folder, questions in json.load(sys.stdin):
    os.chdir(folder)
    card = {}
    exec(re.search("```python(.*?)```", open("README.md", encoding="utf-8").read(), re.DOTALL)[1], card)
    chats = [[card["first_message"](question)] for question in questions]
    ids = card["tokenizer"].apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    found.append([[chat[0]["content"], one, card["act"](chat)] for chat, one in zip(chats, ids)])
print(json.dumps(found))
"""


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "old"))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A run whose LoRA is on embeddings that the head shares, and whose template tells the date."""
    folder = tmp_path_factory.mktemp("a private folder")
    config = random_policy().model.config
    config.tie_word_embeddings = True
    model = LlamaForCausalLM(type(config).from_dict(config.to_dict()))
    model.generation_config.repetition_penalty = 5.0
    model.save_pretrained(folder / "base")
    extras = "{{ strftime_now('%d %b %Y') }}{% if enable_thinking is not false %}Think.{% endif %}"
    byte_tokenizer(extras + TEMPLATE).save_pretrained(folder / "base")
    for name in ("stock.csv", "my_tools.py", "my_reward.py"):
        shutil.copy(ROOT / "examples" / name, folder)
    train(
        folder / "run",
        *(f"model={folder / 'base'}", "lora.targets=[embed_tokens,q_proj]", "algo=sft", "train.steps=0"),
        *("env=custom", f"env.data={folder / 'stock.csv'}", f"env.tools={folder / 'my_tools.py'}"),
        *("env.system_prompt=Use the tools.\r\nBe {brief}.", "env.max_steps=2", "warmup.episodes=4"),
        *("warmup.learning_rate=0.05", f"rewards.mine.function={folder / 'my_reward.py'}:brevity"),
        f"name=key {SECRET}",
    )
    return folder / "run"


def first_message(folder):
    """The card's own function, without its model."""
    source = re.search(r"def first_message.*?\n\n\n", (folder / "README.md").read_text(), re.DOTALL)[0]
    names = {"json": json, "folder": folder}
    exec(source, names)
    return lambda *arguments: names["first_message"](*arguments)["content"]


def change_settings(run, **groups):
    saved = yaml.safe_load((run / "config.yaml").read_text())
    for group, changes in groups.items():
        saved[group] |= changes
    (run / "config.yaml").write_text(yaml.safe_dump(saved))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_plain_transformers_reads_the_same_prompt_and_writes_the_same_action(stored, tied, tmp_path):
    train(tmp_path / "tiny", "env.context=full", "env.max_steps=2")
    runs = [reflectgym.load_run(path) for path in (stored, tied, tmp_path / "tiny")]
    folders = [run.export(tmp_path / f"export-{number}") for number, run in enumerate(runs)]
    asked = [[episode.task.question for episode in run.episodes()] for run in runs]
    jobs = json.dumps(list(zip(map(str, folders), asked, strict=True)))
    done = subprocess.run([sys.executable, "-c", READER], input=jobs, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for run, folder, found in zip(runs, folders, json.loads(done.stdout.splitlines()[-1]), strict=True):
        base = run.path / "base_model" if run.config["model"] == "tiny" else run.config["model"]
        chat = ChatFormat(AutoTokenizer.from_pretrained(base))
        assert found == [[e.prompt, chat.opening(e.prompt), e.steps[0].action.text] for e in run.episodes()]
        assert not re.search("attn_impl|kernel|reflectgym", (folder / "config.json").read_text())


def test_a_lora_on_tied_embeddings_leaves_the_head_alone(tied, tmp_path):
    merged = AutoModelForCausalLM.from_pretrained(reflectgym.load_run(tied).export(tmp_path))
    base = AutoModelForCausalLM.from_pretrained(tied.parent / "base")
    assert base.lm_head.weight is base.model.embed_tokens.weight
    assert torch.equal(merged.lm_head.weight, base.lm_head.weight)
    assert not torch.equal(merged.model.embed_tokens.weight, base.lm_head.weight)
    ids = torch.arange(40)[None]
    expected = PeftModel.from_pretrained(base, tied / "adapter")(input_ids=ids).logits
    assert torch.allclose(merged(ids).logits, expected, atol=1e-3)


def test_no_file_holds_a_path_or_a_secret(tied, tmp_path):
    files = contents(reflectgym.load_run(tied).export(tmp_path))
    for private in (str(tmp_path.parent), "private folder", SECRET):
        assert [path.name for path, content in files.items() if private.encode() in content] == []
    assert "my_reward.py:brevity" in (tmp_path / "README.md").read_text()
    assert ModelCard.load(tmp_path / "README.md").data.base_model is None
    assert read_tools(tmp_path / "tools.json") == read_tools(ROOT / "examples/my_tools.py")


def test_the_card_has_the_scores_of_the_weights_that_were_exported(stored, tmp_path, capsys):
    results = current_results(RunFolder.open(stored))
    warm = results["stages"]["warm_start"]
    warm["metrics"]["success"], warm["intervals"]["success"], warm["errors"] = 0.5, [0.25, 0.75], 1
    (stored / "results.json").write_text(json.dumps(results))
    shutil.copytree(stored / "adapter", stored / "checkpoints/best")
    other = shutil.copytree(stored / "adapter", stored / "checkpoints/step-1") / "adapter_model.safetensors"
    other.write_bytes(other.read_bytes()[:-4] + bytes(4))

    def card(checkpoint):
        main(["export", str(stored), f"out={tmp_path / checkpoint}", f"eval.checkpoint={checkpoint}"])
        assert capsys.readouterr().out == f"{tmp_path / checkpoint}\n"
        return ModelCard.load(tmp_path / checkpoint / "README.md")

    final, warm_start, unscored = card("best"), card("warm_start"), card("step-1")
    assert "| success | 1.000 | 0.541 to 1.000 | 6 |" in final.text and "Errors: 0" in final.text
    assert "| success | 0.500 | 0.250 to 0.750 | 6 |" in warm_start.text and "Errors: 1" in warm_start.text
    assert [one.data.eval_results[0].metric_value for one in (final, warm_start)] == [1, 0.5]
    assert "no held-out scores" in unscored.text and "| success" not in unscored.text
    assert not unscored.data.eval_results


def test_bfloat16_is_merged_in_float32_and_rounded_once(stored):
    change_settings(stored, policy={"dtype": "bfloat16"})
    found = load_file(reflectgym.load_run(stored).export() / "model.safetensors")
    base = AutoModelForCausalLM.from_pretrained(stored / "base_model", dtype=torch.bfloat16).float()
    expected = PeftModel.from_pretrained(base, stored / "adapter").merge_and_unload().bfloat16().state_dict()
    assert found.keys() == expected.keys()
    assert all(value.dtype == torch.bfloat16 and value.equal(expected[key]) for key, value in found.items())


def test_each_part_of_a_mixture_has_its_prompt_and_its_whole_pool(tmp_path):
    weekdays = f"{ROOT / 'examples/my_env.py'}:Weekdays"
    parts = ["env=mixture", "env.weights.toolworld=1", f"env.weights.{weekdays}=1", "env.max_steps=1"]
    train(tmp_path / "run", *parts, "env.parts.toolworld.tools=30", "train.steps=0", "warmup.episodes=0")
    run = reflectgym.load_run(tmp_path / "run")
    folder = run.export()
    for episode in run.episodes():
        listed = re.findall(r"(?m)^- (\w+)\(", episode.prompt)
        prompts = folder / "prompts" / episode.env
        assert first_message(folder)(episode.task.question, listed, prompts) == episode.prompt
    assert len(read_tools(folder / "prompts/toolworld/tools.json")) == 30 + 1  # and the tool search
    card = (folder / "README.md").read_text()
    assert "a retriever found" in card and "success on toolworld" in card and str(ROOT) not in card


def test_tools_that_differ_by_task_are_gathered():
    env = make_env(f"{ROOT / 'examples/my_env.py'}:Weekdays")
    (tool,) = env.shared_tools()

    class Monthly(type(env)):
        def episode_tools(self, task):
            return [type(tool)(reflectgym.ToolSpec(f"month_{task.id[5:7]}"), lambda: "")]

    (form,) = prompt_forms(Monthly(), [], as_react=False).values()
    assert form.differs_by_task and len(form.tools) == 13 and set(form.offered) == {"weekday", "month_01"}


def test_a_model_that_plays_as_react_gets_the_prompt_of_react(stored):
    change_settings(stored, policy={"name": "react", "examples": 0}, env={"reflection": "off"})
    for recorded in stored.glob("episodes*"):
        recorded.unlink()
    env = make_env("toolworld", tools=8, reflection="off")
    (expected,) = next(react(env.begin(env.tasks[0]), ())).turns
    assert first_message(reflectgym.load_run(stored).export())(env.tasks[0].question) == expected


def test_an_unfinished_run_exports_only_a_named_checkpoint(stored, capsys):
    (stored / "results.json").unlink()
    assert re.search("has not finished.*from: warm_start", refusal(capsys, "export", stored))
    main(["export", str(stored), "eval.checkpoint=warm_start"])
    assert "no held-out scores" in (stored / "export/README.md").read_text()


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ({"policy": {"name": "team"}}, [], "holds a team"),
        ({"algo": {"name": "retriever"}}, [], "holds a retriever"),
        ({"rewards": {"mine": {"function": "theirs.py:reward"}}}, [], "trust=true"),
        ({}, ["env.max_steps=9"], "no longer gives the prompts"),
        ({}, ["eval.checkpoint=best"], "has no checkpoint best"),
        ({}, ["policy=oracle"], "Leave out policy="),
        ({}, ["train.steps=3"], "does nothing"),
        ({}, ["out="], "Write: reflectgym export"),
    ],
)
def test_what_cannot_be_exported_is_refused(stored, capsys, saved, given, message):
    change_settings(stored, **saved)
    assert message in refusal(capsys, "export", stored, *given)
    assert not (stored / "export").exists()


def test_an_evaluation_is_refused(tmp_path, capsys):
    command("evaluate", tmp_path / "scored", "policy=oracle", "profile=cpu", "eval.limit=1")
    assert "is an evaluation" in refusal(capsys, "export", tmp_path / "scored")


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(stored, tmp_path, monkeypatch):
    run, before = reflectgym.load_run(stored), contents(tmp_path)
    for taken in (stored, stored / "adapter", stored / "config.yaml"):
        with pytest.raises(InputError, match="never overwritten"):
            run.export(taken)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(PromptForm, "write", full_disk)
    with pytest.raises(InputError, match="No space left"):
        run.export(tmp_path / "new")
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [stored]
