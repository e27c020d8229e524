import io
import json
import re

import pytest

from reflectgym.cli.main import main
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from tests.cli.commands import command, refusal, train
from tests.helpers import answer
from tests.retrievers.tiny import hinted_data, save_tiny_encoder


def test_the_oracle_and_the_random_policy_bound_the_score(tmp_path, hotpot_data, capsys):
    settings = ["env=hotpotqa", f"env.data={hotpot_data}"]
    best = command("evaluate", tmp_path / "best", *settings, "policy=oracle")
    assert (best["n"], best["metrics"]["f1"]) == (3, 1)
    assert best["intervals"]["f1"] == pytest.approx([0.025 ** (1 / 3), 1])
    assert {tag: list(groups) for tag, groups in best["by"].items()} == {
        "level": ["easy", "hard"],
        "type": ["bridge"],
    }
    assert "corpus pooled (10 passages)" in capsys.readouterr().out
    assert command("evaluate", tmp_path / "worst", *settings, "policy=random")["metrics"]["em"] == 0


def test_a_retrieval_miss_is_not_a_policys_error_and_gold_candidates_are_recorded(tmp_path):
    settings = [
        "env.tools=2000",
        "env.k=1",
        "env.hops=2",
        "env.max_steps=2",
        "eval.limit=20",
        "policy=random",
    ]
    missed = command("evaluate", tmp_path / "missed", *settings)["metrics"]
    assert missed["retrieval_miss"] > 0.8
    assert missed["retrieval_miss"] + missed["policy_error"] + missed["success"] == pytest.approx(1)
    given = command("evaluate", tmp_path / "given", *settings, "env.candidates=oracle")
    assert (given["metrics"]["retrieval_miss"], given["protocol"]["candidates"]) == (0, "oracle")


def test_play_shows_each_reward(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"nonsense\n\n/oracle\n{answer('Nobody', 'useful')}\n"))
    main(["play", "task_id=test-0"])
    shown = capsys.readouterr().out
    assert "Format: End with" in shown
    assert re.findall(r"tool_match ([-+.\d]+)", shown) == ["+0.000", "+0.150", "+0.000"]
    assert "Stopped: answered. Return 0.487" in shown


def test_none_from_a_sweep_is_no_value_and_text_stays_text():
    config = load_config(parse_arguments(["profile=cpu", "eval.limit=None", "task_id=007", "out=a,b=${c}"]))
    assert (config.eval.limit, config.task_id, config.out) == (None, "007", "a,b=${c}")


@pytest.mark.parametrize(("gpu", "profile", "dtype"), [(False, "cpu", "float32"), (True, "gpu", "bfloat16")])
def test_the_profile_fits_the_machine(gpu, profile, dtype, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpu)
    config = load_config({})
    assert (config.profile, config.policy.dtype, "135M" in config.model) == (profile, dtype, not gpu)


def write_beir(folder, splits):
    data = hinted_data()
    (folder / "qrels").mkdir(parents=True)
    queries = [query for split in splits for query in data.queries[split]]
    (folder / "corpus.jsonl").write_text(json.dumps([{"_id": k, "text": v} for k, v in data.tools.items()]))
    (folder / "queries.jsonl").write_text(json.dumps([{"_id": q.id, "text": q.text} for q in queries]))
    for split in splits:
        rows = (f"{query.id}\t{query.gold[0]}\t1\n" for query in data.queries[split])
        (folder / "qrels" / f"{split}.tsv").write_text("".join(rows))
    return folder


def train_retriever(tmp_path, *settings):
    recipe = [f"model={save_tiny_encoder(tmp_path / 'encoder')}", "algo.epochs=1", "algo.min_steps=30"]
    return command("train", tmp_path / "retriever", "algo=retriever", *recipe, *settings)


@pytest.mark.parametrize(("splits", "reported"), [(["train", "test"], "test"), (["train"], "held_out")])
def test_a_retrievers_run_is_reproduced_and_never_scored_on_its_training(tmp_path, capsys, splits, reported):
    data, run = write_beir(tmp_path / "data", splits), tmp_path / "retriever"
    results = train_retriever(tmp_path, f"data={data}")
    again = command("evaluate", tmp_path / "again", f"run={run}")
    assert (again["protocol"]["split"], again["metrics"]) == (reported, results["metrics"])
    settings = [
        "task=retrieval",
        f"data={data}",
        "retriever=fused",
        f"retriever.model={run}",
        "eval.split=train",
    ]
    assert "was trained on" in refusal(capsys, "evaluate", *settings)
    assert "was trained on" in refusal(capsys, "evaluate", *settings, f"retriever.model={run / 'retriever'}")


def test_a_policy_trains_behind_a_retriever_trained_on_its_environment(tmp_path):
    world = ["env.tools=60", "env.train_tasks=60"]
    assert train_retriever(tmp_path, *world)["protocol"]["pool_size"] == 60
    results = train(
        tmp_path / "policy", *world, "retriever=fused", f"retriever.model={tmp_path / 'retriever'}"
    )
    assert results["protocol"]["tool_retriever"]["model"] == str(tmp_path / "retriever")
    assert results["metrics"]["retrieval_miss"] < 1
