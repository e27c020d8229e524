from dataclasses import replace

import pytest
import torch
from transformers import T5Config, T5EncoderModel

from reflectgym.evaluation.retrieval.scoring import evaluate_retrieval
from reflectgym.io.files import read_records
from reflectgym.retrievers import RetrieverSettings
from reflectgym.retrievers.encoder import Encoder, weights_digest
from reflectgym.retrievers.trained import load_encoder
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers import snapshots
from reflectgym.trainers.retriever import top_layers
from reflectgym.trainers.retriever.end_to_end import EndToEnd, tune_transformer
from reflectgym.trainers.retriever.examples import encode_examples
from reflectgym.trainers.retriever.loop import new_model
from reflectgym.trainers.retriever.run import RetrieverTrainer
from reflectgym.trainers.retriever.settings import RetrieverTraining
from reflectgym.trainers.retriever.top_layers import TopLayers
from tests.retrievers.tiny import NEW_TOOLS, TOOLS, hinted_data, save_tiny_encoder

QUICK = RetrieverTraining(
    epochs=1, min_steps=40, codes=4, generative_weight=0.1, lora_epochs=2, lora_layers=1
)
TEXTS = ["forecast rain", "please dance now and later", "boss"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"), layers=2)


def start(encoder, settings):
    copy = TopLayers(encoder, settings.lora_layers)
    examples = encode_examples(copy, TOOLS | NEW_TOOLS, hinted_data().split("train"), (), 10)
    torch.manual_seed(0)
    return copy, new_model(examples, settings), examples, settings


def train(encoder, folder):
    run = RunFolder(folder) if folder.exists() else RunFolder.create(folder, {})
    with Tracker(run, mode="disabled") as tracker:
        return RetrieverTrainer(hinted_data(), QUICK, encoder).train(tracker)


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora") / "run"
    train(encoder, folder)
    return folder


@pytest.mark.parametrize("term", ["contrastive", "generative", "reconstruction"])
def test_each_branch_reaches_the_transformer(encoder, term):
    model = EndToEnd(*start(encoder, QUICK))
    losses = model.losses(torch.arange(0, 96, 8), torch.Generator().manual_seed(0))
    assert losses["anchor"].item() == pytest.approx(0, abs=1e-5)
    losses[term].backward()
    # The other half of a LoRA gets its first gradient a step later, since this half starts at zero.
    reached = [weight.grad.any() for key, weight in model.lora.items() if "lora_B" in key]
    assert len(reached) == 6 and all(reached)


def test_the_anchor_holds_tools_that_no_query_needs(encoder):
    def drift(weight):
        settings = replace(QUICK, anchor_weight=weight, lora_epochs=8, lora_learning_rate=0.02)
        copy, joint, examples, _ = start(encoder, settings)
        tuned = tune_transformer(copy, joint, examples, settings, 0, lambda *_: None)
        assert torch.equal(joint.dense.known_tools, tuned.tools[: examples.known])
        return (tuned.tools - examples.tools)[examples.known :].norm()

    assert 0 < drift(1000) < drift(0) / 3


def test_a_run_saves_the_tuned_top_and_leaves_the_starting_encoder_alone(run, encoder):
    before, after = (load_encoder(name).model.state_dict() for name in (encoder, str(run)))
    assert weights_digest(load_encoder(encoder).model) == weights_digest(Encoder(encoder).model)
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert len(changed) == 6 and all(".layer.1." in key for key in changed)
    assert evaluate_retrieval(hinted_data(), RetrieverSettings("dense", str(run)))["metrics"]["ndcg@3"] > 0.95
    (logged,) = (row for row in read_records(run / "metrics.jsonl") if row["phase"] == "retriever_lora")
    assert {"anchor", "contrastive", "generative"} <= set(logged)


def test_a_run_that_stops_within_the_lora_ends_as_one_that_never_did(run, encoder, tmp_path, monkeypatch):
    losses, calls = EndToEnd.losses, []

    def stop_once(*arguments):
        calls.append(None)
        if len(calls) == 5:  # an epoch has three updates
            raise KeyboardInterrupt
        return losses(*arguments)

    monkeypatch.setattr(snapshots, "SAVING_SHARE", float("inf"))
    monkeypatch.setattr(EndToEnd, "losses", stop_once)
    with pytest.raises(KeyboardInterrupt):
        train(encoder, tmp_path / "run")
    train(encoder, tmp_path / "run")
    assert len(calls) == 5 + 3
    assert load_encoder(str(tmp_path / "run")).fingerprint == load_encoder(str(run)).fingerprint


@pytest.mark.parametrize(("room", "passes"), [(2**20, 1), (0, 2)])
def test_kept_states_spare_the_frozen_layers_and_change_no_vector(encoder, monkeypatch, room, passes):
    copy, made = TopLayers(encoder, 1), []
    monkeypatch.setattr(top_layers, "MOST_KEPT_BYTES", room)
    copy.model.transformers_model.encoder.layer[0].register_forward_hook(lambda *_: made.append(None))
    copy.encode(TEXTS, "query")
    others = TEXTS[::-2]  # in another order, and with less padding
    assert copy.encode(others, "query") == pytest.approx(Encoder(encoder).encode(others, "query"), abs=1e-5)
    assert len(made) == passes


def test_a_model_whose_layers_cannot_be_skipped_runs_them_all(tmp_path):
    name = save_tiny_encoder(tmp_path)
    config = T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    T5EncoderModel(config).save_pretrained(name)
    copy = TopLayers(name, 1)
    copy.encode(TEXTS, "query")
    assert copy.encode(TEXTS, "query") == pytest.approx(Encoder(name).encode(TEXTS, "query"), abs=1e-6)
