"""A model, an adapter or an encoder is loaded whole or not at all, and runs no code of its own."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from reflectgym import InputError
from reflectgym.inference.adapters import load_adapters
from reflectgym.inference.models import save_adapter
from reflectgym.policies.local import load_policy
from reflectgym.policies.settings import PolicySettings
from reflectgym.retrievers.encoder import Encoder
from tests.models import random_policy, save_random_model
from tests.retrievers.tiny import save_tiny_encoder

CPU = PolicySettings(device="cpu")


def damage(file, part, how="missing"):
    weights = load_file(file)
    for key in [key for key in weights if part in key]:
        weight = weights.pop(key)
        if how != "missing":
            weights[key] = weight[:-1].clone()
    save_file(weights, file, {"format": "pt"})


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("how", ["missing", "misshapen"])
@pytest.mark.parametrize("key", ["lm_head.weight", "layers.1.mlp.up_proj.weight"])
def test_a_model_with_a_faulty_weight_is_refused(tmp_path, key, how):
    damage(save_random_model(tmp_path) / "model.safetensors", key, how)
    with pytest.raises(InputError, match=key):
        load_policy(str(tmp_path), CPU)


def test_a_config_that_leaves_layers_out_is_refused(tmp_path):
    edit(save_random_model(tmp_path) / "config.json", num_hidden_layers=1)
    with pytest.raises(InputError, match=r"model\.layers\.1\."):
        load_policy(str(tmp_path), CPU)


def test_a_tied_head_is_not_missing(tmp_path):
    damage(save_random_model(tmp_path) / "model.safetensors", "lm_head")
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    policy = load_policy(str(tmp_path), CPU)
    assert policy.model.lm_head.weight is policy.model.get_input_embeddings().weight
    assert "model_revision" not in policy.describe()


@pytest.mark.parametrize("how", ["missing", "misshapen"])
@pytest.mark.parametrize("faulty", ["look_up", "look"])
def test_an_adapter_with_a_faulty_weight_is_refused(tmp_path, faulty, how):
    names = ["look_up", "look"]
    for name in names:
        save_adapter(random_policy().model, tmp_path / name)
    assert list(load_adapters(random_policy().model.unload(), tmp_path, names).peft_config) == names
    damage(tmp_path / faulty / "adapter_model.safetensors", "1.mlp.up_proj.lora_B", how)
    with pytest.raises(InputError, match=r"1\.mlp\.up_proj\.lora_B"):
        load_adapters(random_policy().model.unload(), tmp_path, names)


@pytest.mark.parametrize("how", ["missing", "misshapen"])
def test_an_encoder_with_a_faulty_weight_is_refused(tmp_path, how):
    save_tiny_encoder(tmp_path)
    damage(tmp_path / "model.safetensors", "pooler")
    assert Encoder(str(tmp_path)).encode(["rain"], "query").shape == (1, 32)
    damage(tmp_path / "model.safetensors", "intermediate.dense.weight", how)
    with pytest.raises(InputError, match=r"intermediate\.dense\.weight"):
        Encoder(str(tmp_path))


def test_an_encoder_without_its_vocabulary_is_refused(tmp_path):
    for file in Path(save_tiny_encoder(tmp_path)).glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="encoder"):
        Encoder(str(tmp_path))


def test_a_hub_models_revision_is_recorded(tmp_path, monkeypatch):
    commit, repository = "5e" * 20, tmp_path / "hub" / "models--someone--small"
    shutil.copytree(save_random_model(tmp_path / "model"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("reflectgym.inference.models.must_stay_offline", lambda _: True)
    assert load_policy("someone/small", CPU).at_temperature(1).describe()["model_revision"] == commit


def with_own_code(folder):
    """The file that the folder's code would make."""
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()\n")
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "own.Own")
    edit(folder / "config.json", auto_map=classes)
    return folder / "ran"


def test_a_models_folder_runs_no_code(tmp_path):
    ran = with_own_code(save_random_model(tmp_path))
    edit(tmp_path / "config.json", model_type="own")
    with pytest.raises(InputError):
        load_policy(str(tmp_path), CPU)
    assert not ran.exists()


def test_an_adapters_folder_runs_no_code(tmp_path, monkeypatch):
    save_adapter(random_policy().model, tmp_path)
    (tmp_path / "own_core.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    edit(tmp_path / "adapter_config.json", megatron_config={"a": 1}, megatron_core="own_core")
    with pytest.raises(InputError):
        load_adapters(random_policy().model.unload(), tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("through", ["its own trust", "a module"])
def test_an_encoders_folder_runs_no_code(tmp_path, through):
    folder = tmp_path / "saved"
    Encoder(save_tiny_encoder(tmp_path / "plain")).model.save(str(folder), create_model_card=False)
    ran = with_own_code(folder)
    if through == "a module":
        (folder / "modules.json").write_text('[{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]')
    else:
        trusting = {f"{part}_args": {"trust_remote_code": True} for part in ("model", "config", "tokenizer")}
        edit(folder / "sentence_bert_config.json", **trusting)
    with suppress(InputError):
        Encoder(str(folder))
    assert not ran.exists()
