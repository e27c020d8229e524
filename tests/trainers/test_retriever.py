import shutil
from dataclasses import replace
from itertools import product

import pytest
import torch

from reflectgym import InputError
from reflectgym.evaluation.results import Origin, with_origin
from reflectgym.evaluation.retrieval.data import Query, RetrievalData
from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.io.files import read_records
from reflectgym.retrievers import RetrieverSettings, build_retriever
from reflectgym.retrievers.trained import load_encoder
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.retriever.examples import choose_splits, encode_examples, set_aside
from reflectgym.trainers.retriever.loop import fit, tune_bonus
from reflectgym.trainers.retriever.run import RetrieverTrainer
from reflectgym.trainers.retriever.settings import RetrieverTraining
from tests.retrievers.tiny import FILLERS, NEW_TOOLS, TOOLS, hinted_data, save_tiny_encoder

QUICK = RetrieverTraining(epochs=1, min_steps=60, codes=4, generative_weight=0.1)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    run = RunFolder.create(tmp_path_factory.mktemp("run"), {})
    with Tracker(run, mode="disabled") as tracker:
        trained = RetrieverTrainer(hinted_data(), QUICK, encoder).train(tracker)
    run.write_results(with_origin(trained.results, Origin({}, training=trained.record)))
    return run


@pytest.fixture(scope="module")
def examples(encoder):
    return encode_examples(load_encoder(encoder), TOOLS, hinted_data().split("train"), (), 10)


def dense(path):
    return RetrieverSettings("dense", str(path))


def test_training_learns_what_the_encoder_could_not_know(run, encoder):
    assert evaluate_retrieval(hinted_data(), dense(encoder))["metrics"]["ndcg@3"] < 0.6
    assert run.results()["metrics"]["ndcg@3"] > 0.95
    assert (run.results()["n"], run.results()["protocol"]["split"]) == (32, "test")


def test_each_loss_and_the_codebooks_are_logged(run):
    first, *_, last = (row for row in read_records(run.path / "metrics.jsonl") if row["phase"] == "retriever")
    assert {"calibration", "commitment", "codebook_use_3", "collisions"} <= set(last)
    assert all(last[name] < first[name] for name in ("loss", "contrastive", "generative", "reconstruction"))


def test_a_moved_run_gives_the_same_numbers_from_the_dense_branch_alone(run, tmp_path, monkeypatch):
    monkeypatch.setenv("REFLECTGYM_CACHE", str(tmp_path / "cache"))
    moved = shutil.copytree(run.path, tmp_path / "moved")
    state = torch.get_rng_state()
    assert evaluate_retrieval(hinted_data(), dense(moved))["metrics"] == run.results()["metrics"]
    assert torch.equal(torch.get_rng_state(), state)
    assert {path.suffix for path in moved.glob("retriever/**/*.*")} == {".json", ".safetensors"}
    parts = dict(load_encoder(str(moved)).dense.named_children())
    assert set(parts) == {"query_encoder", "tool_encoder"}


def test_tools_added_after_training_are_found(run):
    retriever = build_retriever(dense(run.path), TOOLS)
    retriever.add(NEW_TOOLS)
    assert not retriever.index.vectors[-2:, 64:].any()
    assert [retriever.search(text, 1)[0].id for text in NEW_TOOLS.values()] == list(NEW_TOOLS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("dense.safetensors", "cut", "Can't read"), ("retriever.json", '{"format": 99}', "newer reflectgym")],
)
def test_an_unreadable_checkpoint_is_refused(run, tmp_path, name, content, message):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    (copy / "retriever" / name).write_text(content)
    with pytest.raises(InputError, match=message):
        build_retriever(dense(copy), TOOLS)


def test_bad_input_is_refused_before_training(run, encoder):
    with pytest.raises(InputError, match="is a trained retriever"):
        RetrieverTrainer(hinted_data(), QUICK, str(run.path))
    with pytest.raises(InputError, match="Did you mean train"):
        RetrieverTrainer(hinted_data(), replace(QUICK, train_split="trian"), encoder)
    with pytest.raises(InputError, match="generative_weight=-1"):
        RetrieverTraining(generative_weight=-1)


def test_the_seed_decides_the_weights(examples):
    def weights(seed):
        return (
            fit(examples, replace(QUICK, min_steps=3), seed, lambda *_: None)
            .dense.tool_encoder.layers[0]
            .weight
        )

    assert torch.equal(weights(0), weights(0))
    assert not torch.equal(weights(0), weights(1))


def test_the_bonus_is_kept_only_where_it_helps(examples):
    branch = fit(examples, replace(QUICK, generative_weight=0, min_steps=30), 0, lambda *_: None).dense
    tune_bonus(branch, examples.train, examples.tools)
    assert branch.strength > 0
    nearest = (examples.train.vectors @ examples.tools.T).argmax(1, keepdim=True)
    tune_bonus(branch, replace(examples.train, gold=list(nearest)), examples.tools)
    assert branch.strength == 0


def test_subquestions_are_examples_and_negatives_are_sampled(encoder):
    pool = TOOLS | {" ".join(words): " ".join(words) for words in product(FILLERS, repeat=2)}
    parts = (Query("a", "umbrella", ("weather",)), Query("b", "dance", ("music",)))
    query = Query("q", "umbrella dance", ("weather", "music"), parts)
    examples = encode_examples(load_encoder(encoder), pool, [query], (), 30)
    batch = examples.batch(torch.arange(3), 5, torch.Generator().manual_seed(0))
    assert len(examples.tools) == 32
    assert 5 <= len(batch.tools) <= 7
    assert batch.gold.sum(1).tolist() == [2, 1, 1]
    assert torch.equal(batch.gold[0], batch.gold[1] | batch.gold[2])


def test_held_out_tools_and_queries_stay_out_of_training(encoder):
    data = hinted_data()
    data = replace(data, queries={**data.queries, "train": data.split("train") * 2})
    splits = choose_splits(data, replace(QUICK, held_out_queries=0.2, held_out_tools=0.25))
    assert len(splits.hidden_tools) == 2
    assert not any(query.needed & splits.hidden_tools for query in splits.train)
    assert not {query.text for query in splits.train} & {query.text for query in splits.test}
    assert set(splits.train + splits.test) == set(data.split("train"))
    assert (
        len(encode_examples(load_encoder(encoder), TOOLS, splits.train, splits.hidden_tools, 99).tools) == 6
    )


def test_results_are_never_on_a_split_that_overlaps_training():
    queries = hinted_data().split("train")
    splits = choose_splits(RetrievalData(TOOLS, {"G1": queries[:9], "all": queries}), QUICK)
    assert (splits.train_name, splits.test_name, len(splits.test)) == ("all", "held_out", 10)
    assert set(splits.train).isdisjoint(splits.test)


def test_tuning_queries_come_from_the_train_split_when_it_can_spare_them():
    queries = [Query(str(n), f"text {n}", ("mail",)) for n in range(300)]
    fitted, spare = set_aside(queries)
    assert len(spare) == 30
    assert set(fitted) == set(queries) - set(spare)
    assert set_aside(queries[:50]) == (queries[:50], [])


def test_the_start_of_a_tool_counts_for_more_than_its_end_but_not_of_a_query(encoder, examples):
    texts = [" ".join(["rain", *FILLERS * 3, "song"]), " ".join(["song", *FILLERS * 3, "rain"]), "rain"]
    tools, queries = (
        load_encoder(encoder).pooled(texts, side, examples.general)[:, 32:] for side in ("document", "query")
    )
    assert tools[0] @ queries[2] > tools[1] @ queries[2] + 0.01
    assert torch.allclose(queries[0], queries[1], atol=1e-6)
