"""Bad input ends in one message with the cause and the remedy, and leaves no run folder."""

import re

import pytest

from reflectgym.io.hub import must_stay_offline
from tests.cli.commands import refusal
from tests.models import byte_tokenizer


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train"),
        ("train env=hotpot", "Did you mean hotpotqa"),
        ("train train.step=3", "Did you mean train.steps"),
        ("train steps=3", "Did you mean train.steps"),
        ("train env.hop=1", "Did you mean env.hops"),
        ("train train.steps=many", "train.steps=many is not valid"),
        ("train train.steps=-1", "must be at least 0"),
        ("train train=3", "group of settings"),
        ("train --env hotpotqa", "key=value"),
        ("train algo=sac", "not one of: .*grpo"),
        ("train profile=tpu", "not one of: auto"),
        ("train env.reflection=always", "not one of: step"),
        ("train train.updates_per_step=7", "must divide"),
        ("train rewards.refletion.weight=0", "Did you mean reflection"),
        ("train rewards.mine.function=nowhere:reward", "Can't import nowhere"),
        ("train env=hotpotqa env.data=missing.json", "does not exist"),
        ("train env=hotpotqa env.data=wrong.json", "Row 1 .* has no 'question'. Expected"),
        ("train env=custom env.data=wrong.json", "has no question"),
        ("train eval.split=train", "are training tasks"),
        ("train eval.split=tset", "Did you mean test"),
        ("train policy=oracle", "Did you mean to evaluate"),
        ("train data=.", "env.data="),
        ("train model=.", "Can't load model=."),
        ("train model=tiny env.train_tasks=9 lora.targets=nothing", "lora.targets"),
        ("train lora.targets=[q_proj,lm_head]", "Take it out of lora.targets"),
        ("train algo=retriever data=.", "holds no retrieval data"),
        ("train algo=retriever algo.epochs=0", "algo.epochs=0 must be"),
        ("train algo=retriever eval.split=validation", "does nothing.*algo.held_out_queries"),
        ("train algo=retriever train.steps=1", "does nothing.*algo.epochs"),
        ("train algo=retriever algo.levels=5", "does nothing.*algo.generative_weight"),
        ("train algo=retriever algo.anchor_weight=1", "does nothing.*algo.lora_epochs"),
        ("train algo=retriever algo.lora_rank=4 algo.lora_epochs=0 data=.", "holds no retrieval data"),
        ("train model=tiny retriever.model=.", "Add retriever=dense"),
        ("train wandb.project=team/project", "WANDB_ENTITY"),
        ("train policy.device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("evaluate task=retrieval retriever.model=.", "Add retriever=dense"),
        ("evaluate task=retrieval retriever=dense model=.", "retriever.model="),
        ("evaluate policy=oracle model=.", "has no model"),
        ("evaluate eval.checkpoint=warm_start", "run="),
        ("evaluate run=.", "not a run folder"),
        ("evaluate train.steps=1", "a setting of training"),
        ("evaluate policy=orakle", "Did you mean oracle"),
        ("evaluate policy=oracle eval.limit=0", "at least 1"),
        ("evaluate task=retrieval retriever=bm52", "Did you mean bm25"),
        ("evaluate env=mixture policy=oracle", "env.weights"),
        ("play task_id=none-such", "has no task none-such"),
    ],
)
def test_the_message_names_the_cause(arguments, message, tmp_path, capsys):
    (tmp_path / "wrong.json").write_text('[{"text": "Hello"}]')
    command, *settings = arguments.split()
    # The default model would be looked up on the hub.
    model = [] if command == "play" or re.search("model=|retriev|policy=o", arguments) else ["model=tiny"]
    assert re.search(message, refusal(capsys, command, *model, *settings))
    assert not (tmp_path / "runs").exists()


def test_a_model_with_no_chat_template_is_refused_before_its_weights_are_read(tmp_path, capsys):
    byte_tokenizer(template=None).save_pretrained(tmp_path / "base")
    assert "has no chat template. Set model=" in refusal(capsys, "train", "model=base")


@pytest.mark.parametrize(
    "arguments",
    ["train model=some/model", "evaluate task=retrieval retriever=dense retriever.model=some/model"],
)
def test_an_unreachable_hub_is_asked_once(arguments, monkeypatch, capsys):
    asked = []

    def unreachable(url, timeout):
        asked.append(timeout)
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", unreachable)
    assert re.search(r"\(no route\).*downloaded copy", refusal(capsys, *arguments.split()))
    assert asked == [5]
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: "config.json")
    assert must_stay_offline("fetched/before")
