"""Training that starts from a run, is extended, takes the user's chats, or changes every weight."""

# ruff: noqa: F811
import json

import pytest
import torch
from safetensors.torch import load_file

import reflectgym
from reflectgym import InputError
from reflectgym.algorithms import GRPO, advantages
from reflectgym.envs import make_env
from reflectgym.experiment.isolation import isolated
from reflectgym.experiment.lineage import start_record
from reflectgym.experiment.training import training_config
from reflectgym.io.files import json_lines, read_records
from reflectgym.storage.run_folder import RunFolder
from reflectgym.trainers.sft.chats import read_chats
from tests.cli.commands import command, refusal, train
from tests.cli.test_own_algorithms import EXAMPLES, OWN, rl_lines, same_weights, small, stop_before  # noqa: F401
from tests.helpers import write_hotpot
from tests.models import assert_same_gradient, gradient, plain_logprobs, random_policy
from tests.trainers import test_grpo

FULL = "full_model/model.safetensors"


def actions(run, name="episodes.jsonl"):
    return [[step["action"]["text"] for step in row["steps"]] for row in read_records(run / name)]


def test_a_run_starts_from_anothers_policy_and_carries_its_trained_tasks(tmp_path, small):
    command(
        "train", first := tmp_path / "first", *small, "algo=dapo", "algo.epsilon=0.1", "warmup.episodes=2"
    )
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    results = command("train", second := tmp_path / "second", f"run={first}", "train.steps=1")
    assert before == {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
    assert list(results["stages"]) == ["start", "rl"]
    assert actions(second, "episodes_start.jsonl") == actions(first) and not same_weights(first, second)
    assert RunFolder(second).config()["algo"] == RunFolder(first).config()["algo"]
    assert RunFolder(first).trained_keys() < RunFolder(second).trained_keys()
    assert results["protocol"]["training"]["started_from"]["training"]["demonstrations"] == 2
    command("train", tmp_path / "afresh", *small, "algo=dapo", "algo.epsilon=0.1", "train.steps=1")
    labels = sorted(method.label for method in reflectgym.compare(second, tmp_path / "afresh").methods)
    assert labels[0] == "dapo" and labels[1].startswith("trained.from=dapo-toolworld-")


def test_a_leak_through_an_earlier_run_or_a_teacher_is_seen(tmp_path, capsys, small):
    command("train", first := tmp_path / "first", *small, "train.steps=1")
    data = write_hotpot(tmp_path / "hotpotqa")
    command("train", second := tmp_path / "second", f"run={first}", "env=hotpotqa", f"env.data={data}")
    back = ["env=toolworld", "env.tools=5", "env.train_tasks=12", "eval.split=train", "eval.limit=all"]
    assert "are training tasks" in refusal(capsys, "evaluate", f"run={second}", *back)
    command(
        "train",
        taught := tmp_path / "taught",
        *small,
        "algo=distill",
        f"algo.teacher={second}",
        "train.steps=1",
    )
    assert RunFolder(second).trained_keys() <= RunFolder(taught).trained_keys()


def test_a_checkpoint_can_be_the_start_and_is_not_passed_on(tmp_path):
    train(first := tmp_path / "first")
    start = [f"run={first}", "eval.checkpoint=warm_start", "train.steps=0"]
    command("train", second := tmp_path / "second", *start)
    assert actions(second) == actions(first, "episodes_warm_start.jsonl")
    command("evaluate", tmp_path / "again", f"run={second}", "eval.limit=4")
    assert actions(tmp_path / "again") == actions(second)


def test_what_a_run_cannot_build_on_is_refused(tmp_path, capsys, small):
    command("train", first := tmp_path / "first", *small, "train.steps=0")
    command("evaluate", scored := tmp_path / "scored", "policy=oracle", "eval.limit=1", "profile=cpu")
    assert "Leave out lora.rank=" in refusal(capsys, "train", f"run={first}", "lora.rank=4")
    assert "can't start from a run" in refusal(capsys, "train", f"run={first}", "algo=autoact")
    assert "holds no policy" in refusal(capsys, "train", f"run={scored}")
    assert "with run=" in refusal(capsys, "train", *small, f"out={first}", "resume=true")


def test_someone_elses_algorithm_is_not_run_unasked(tmp_path, monkeypatch, capsys, small):
    own = [word for word in small if not word.startswith("rewards.")]
    command("train", first := tmp_path / "first", *own, "train.steps=0", f"algo={OWN['entropy_bonus'][0]}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    assert "trust=true" in refusal(capsys, "train", f"run={first}")
    assert type(training_config({"run": str(first), "algo.name": "grpo"}).algo) is GRPO


@pytest.mark.parametrize(
    ("settings", "file"),
    [(["algo=ppo"], "adapter/adapter_model.safetensors"), (["lora.enabled=false"], FULL)],
    ids=["lora", "full"],
)
def test_an_extended_run_is_the_longer_run(tmp_path, monkeypatch, capsys, small, settings, file):
    settings = [
        *small,
        *settings,
        "algo.beta=0.1",
        "warmup.episodes=2",
        "warmup.cache=false",
        "correction.episodes=2",
    ]
    whole = command("train", tmp_path / "whole", *settings, "train.steps=4")
    early = command("train", run := tmp_path / "run", *settings, "train.steps=2")
    assert "train.steps=2, not 1" in refusal(
        capsys, "train", *settings, f"out={run}", "resume=true", "train.steps=1"
    )
    monkeypatch.setattr("reflectgym.trainers.policy.warm_start", None)
    stop_before(monkeypatch, 4, run, *settings, "train.steps=4", "resume=true")
    assert not (run / "results.json").exists()
    longer = command("train", run, *settings, "train.steps=4", "resume=true")
    assert same_weights(run, tmp_path / "whole", file) and rl_lines(run) == rl_lines(tmp_path / "whole")
    assert longer["stages"] == whole["stages"] and longer["protocol"]["training"]["rl_episodes"] == 32
    assert json.loads((run / "checkpoints/step-2/results.json").read_text()) == early
    command("evaluate", tmp_path / "then", f"run={run}", "eval.checkpoint=step-2", "eval.limit=1")
    assert actions(tmp_path / "then") == actions(run / "checkpoints/step-2")


def test_full_fine_tuning_has_the_plain_gradient_of_every_weight(tmp_path):
    def whole():
        policy = random_policy()
        policy.model = policy.model.merge_and_unload().requires_grad_()
        return policy

    (report,), (found,) = test_grpo.train(tmp_path, whole(), micro_batch=2)
    model = whole().model
    for group in (report.rollouts[:4], report.rollouts[4:]):
        for one, steps in zip(group, advantages.grpo([one.episode for one in group]), strict=True):
            (-steps[0] * plain_logprobs(model, one.sequence(), 0.9).mean() / 8).backward()
    assert len(found) == model.num_parameters()
    assert_same_gradient(gradient(model), found)


def test_a_run_goes_from_a_lora_to_full_fine_tuning_and_back(tmp_path):
    train(first := tmp_path / "first")
    command("train", full := tmp_path / "full", f"run={first}", "lora.enabled=false")
    command("train", last := tmp_path / "last", f"run={full}", "lora.enabled=true", "lora.rank=2")
    assert [RunFolder(run).config()["train"]["learning_rate"] for run in (first, full, last)] == [
        3e-4,
        3e-5,
        3e-4,
    ]
    assert actions(full, "episodes_start.jsonl") == actions(first)
    assert actions(last, "episodes_start.jsonl") == actions(full)
    for run in (full, last):
        command("evaluate", run / "again", f"run={run}", "eval.limit=4")
        assert actions(run / "again") == actions(run)
    exported, trained = (
        load_file(reflectgym.load_run(full).export() / "model.safetensors"),
        load_file(full / FULL),
    )
    assert all(torch.equal(exported[name], value) for name, value in trained.items())
    assert "All its weights were fine-tuned" in (full / "export/README.md").read_text()


def test_full_fine_tuning_in_half_precision_is_refused():
    given = {"lora.enabled": "false", "profile": "gpu"}
    assert training_config(given).policy.dtype == "float32"
    with pytest.raises(InputError, match="rounded away"):
        training_config({**given, "policy.dtype": "bfloat16"})


def test_chats_in_the_usual_layouts_read_alike(tmp_path):
    call = '<tool_call>{"name": "find", "arguments": {"name": "Ada"}}</tool_call>'
    expected = [["Be brief.\nWho?", call, "Result: Bo", "<answer>Bo</answer>"]]
    native = {"function": {"name": "find", "arguments": '{"name": "Ada"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Who?"}]},
        {"role": "assistant", "content": None, "tool_calls": [native]},
        {"role": "tool", "content": "Bo"},
        {"role": "assistant", "content": "<answer>Bo</answer>"},
        {"role": "user", "content": "Thanks."},
    ]
    shared = [{"From": ("Human", "GPT")[index % 2], "Value": text} for index, text in enumerate(expected[0])]
    for text in (
        json_lines([{"messages": messages}]) + "\n",
        json.dumps([{"Conversations": shared}], indent=1),
    ):
        (tmp_path / "chats.json").write_text(text)
        assert read_chats(tmp_path / "chats.json", True).turns == expected
    policy = random_policy()
    ((sequence,),) = read_chats(tmp_path / "chats.json", True).examples(policy)
    written = policy.chat.tokenizer.decode([sequence.ids[index] for index in sequence.trained])
    assert written == f"{call}<|end|><answer>Bo</answer><|end|>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Who?"}, 'no "messages"'),
        ({"messages": [{"role": "user", "content": "Who?"}]}, "says nothing"),
        ({"messages": [{"role": "narrator", "content": "Once"}]}, "the role narrator"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "starts with the assistant"),
        ({"messages": [{"role": "user"}, {"role": " Assistant", "content": "Hi"}]}, "has no content"),
        ({"task": {}, "steps": []}, "no whole episode"),
    ],
)
def test_a_bad_chat_is_named(tmp_path, row, message):
    (tmp_path / "chats.jsonl").write_text(json_lines([row]))
    with pytest.raises(InputError, match=f"Row 1 of .*{message}"):
        read_chats(tmp_path / "chats.jsonl", True)


def test_a_runs_episodes_are_a_warm_start_unless_they_are_the_test_tasks(tmp_path, capsys, small):
    oracle = ["policy=oracle", "profile=cpu", "env.tools=5", "env.train_tasks=12", "eval.limit=3"]
    command("evaluate", shown := tmp_path / "shown", *oracle, "eval.split=train")
    command("evaluate", tested := tmp_path / "tested", *oracle)
    own = [word for word in small if not word.startswith("warmup.")] + ["algo=sft", "eval.limit=3"]
    training = command("train", run := tmp_path / "run", *own, f"warmup.data={shown}")["protocol"]["training"]
    assert (training["warm_start"], training["demonstrations"], training["correction"]) == (
        "a run's episodes",
        3,
        None,
    )
    assert "3 of the 12 tasks" in refusal(
        capsys, "evaluate", f"run={run}", "eval.split=train", "eval.limit=all"
    )
    assert "3 of the 3 tasks" in refusal(capsys, "train", *own, f"warmup.data={tested}")
    question = make_env("toolworld", tools=5, train_tasks=12, split="test").tasks[0].question
    said = [
        {"role": "user", "content": f"Use tools.\nTask: {question}"},
        {"role": "assistant", "content": "No."},
    ]
    (tmp_path / "chats.jsonl").write_text(json_lines([{"messages": said}]))
    assert "1 of the" in refusal(capsys, "train", *own, "eval.limit=all", "warmup.data=chats.jsonl")


def test_a_lora_on_a_run_that_was_extended_since_is_refused(tmp_path, capsys, small):
    settings = [*small, "lora.enabled=false"]
    command("train", full := tmp_path / "full", *settings, "train.steps=1")
    command("train", child := tmp_path / "child", f"run={full}", "lora.enabled=true")
    command("train", full, *settings, "train.steps=2", "resume=true")
    assert "have changed since" in refusal(capsys, "evaluate", f"run={child}")
    command("evaluate", tmp_path / "again", f"run={child}", f"model={full}/checkpoints/step-1")
    assert actions(tmp_path / "again") == actions(child)


def test_a_parents_code_sets_it_apart_and_its_settings_hold_under_a_relative_path(tmp_path, small):
    source, methods = (EXAMPLES / "entropy_bonus.py").read_text(), set()
    for name, code in {"first": source, "second": source.replace("- weight", "+ weight")}.items():
        (tmp_path / "mine.py").write_text(code)
        own = ["algo=mine.py:EntropyBonus", "algo.bonus=3", "train.steps=0", "eval.allow_trained=true"]
        with isolated({}):
            command("train", tmp_path / name, *small, *own)
        methods.add(start_record(RunFolder(tmp_path / name), None)["method"])
    config = training_config({"run": "second", "algo.name": "mine.py:EntropyBonus"})
    assert (len(methods), config.algo.bonus, config.eval.allow_trained) == (2, 3, False)
