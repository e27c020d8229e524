"""Models that have more than a text decoder, and the weights that other libraries are sent."""

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file

from reflectgym.envs import make_env
from reflectgym.inference.engines.choice import why_builtin
from reflectgym.inference.merging import checkpoint_tensors, merged_copy
from reflectgym.inference.models import add_lora, load_model
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.settings import InferenceSettings, LoraSettings
from reflectgym.inference.tokens import TokenSequence
from reflectgym.policies.local import load_policy
from reflectgym.policies.settings import PolicySettings
from tests.models import random_policy, save_random_model, save_vision_model, with_random_lora

CPU = InferenceSettings(device="cpu")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "experts", "llama"])
def test_weights_are_sent_under_the_names_of_the_models_files(tmp_path, family):
    save = save_random_model if family in ("experts", "llama") else save_vision_model
    files = load_file(save(tmp_path, family) / "model.safetensors")
    model = with_random_lora(load_model(str(tmp_path), CPU)[0])
    sent = dict(checkpoint_tensors(model))
    assert sent.keys() <= files.keys()
    assert all("visual" in name for name in files.keys() - sent.keys())
    changed = {name for name, tensor in sent.items() if not torch.equal(tensor, files[name])}
    assert any("q_proj" in name for name in changed) and not any("norm" in name for name in changed)

    ids = torch.tensor([[5, 6, 7, 8]])
    assert torch.allclose(merged_copy(model)(ids).logits, model(ids).logits, atol=1e-4)


def test_a_lora_on_tied_embeddings_leaves_the_head_of_the_copy_alone(tmp_path):
    model = load_model(str(save_vision_model(tmp_path, "gemma3")), CPU)[0]
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    head = model.get_output_embeddings().weight.clone()
    plain = merged_copy(with_random_lora(model, targets=["embed_tokens"]))
    assert torch.equal(plain.get_output_embeddings().weight, head)
    assert not torch.equal(plain.get_input_embeddings().weight, head)


@pytest.mark.parametrize("settings", [{}, {"targets": ["q_proj"]}, {"depth": 0.5}])
def test_every_weight_of_a_lora_gets_a_gradient_in_a_model_with_a_vision_tower(tmp_path, settings):
    model = load_model(str(save_vision_model(tmp_path, "gemma3")), CPU)[0]
    assert any("vision" in name and "q_proj" in name for name, _ in model.named_modules())
    model = add_lora(model, LoraSettings(rank=2, **settings), seed=0)
    score_tokens(model, [TokenSequence([5, 6, 7], [1, 2])]).sum().backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert trained and all(weight.grad is not None for weight in trained)


def test_both_engines_play_alike_with_such_a_model(tmp_path):
    env, folder = (
        make_env("toolworld", tools=5, train_tasks=2, max_steps=2),
        save_vision_model(tmp_path, "gemma3"),
    )
    own, library = (
        load_policy(str(folder), PolicySettings(device="cpu", max_action_tokens=6, engine=name)).play(
            env, env.tasks
        )
        for name in ("builtin", "transformers")
    )
    assert [one.sequence() for one in own] == [one.sequence() for one in library]


def test_hub_kernels_are_never_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not load_model(str(save_random_model(tmp_path)), InferenceSettings())[0].use_kernels


def test_an_update_far_below_bfloat16s_step_survives_the_merge_on_average():
    model = with_random_lora(random_policy().model.unload().bfloat16())
    layers = {name: one for name, one in model.get_base_model().named_modules() if hasattr(one, "lora_B")}
    for layer in layers.values():
        layer.lora_B["default"].weight.data *= 0.01
    plain, again = merged_copy(model), merged_copy(model)
    wanted = torch.cat([one.get_delta_weight("default").flatten() for one in layers.values()])
    found = torch.cat(
        [(plain.get_submodule(n).weight.float() - one.weight).flatten() for n, one in layers.items()]
    )
    nearest = torch.cat(
        [
            ((w := one.weight) + one.get_delta_weight("default")).bfloat16().float().sub(w).flatten()
            for one in layers.values()
        ]
    )
    assert (nearest @ wanted) / (wanted @ wanted) < 0.85
    assert (found @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.05)
    assert all(map(torch.equal, plain.parameters(), again.parameters()))


@pytest.mark.parametrize(("target", "is_refused"), [("embed_tokens", True), ("q_proj", False)])
def test_vllm_is_not_sent_a_lora_on_tied_embeddings(tmp_path, target, is_refused):
    model = with_random_lora(load_model(str(save_vision_model(tmp_path, "gemma3")), CPU)[0], targets=[target])
    assert ("tied weight" in str(why_builtin(model, "vllm"))) == is_refused
    assert why_builtin(model, "transformers") is None


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["q_proj"], use_dora=True),
        LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]),
        IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
    ],
)
def test_an_adapter_that_the_merge_would_change_is_left_to_the_built_in_engine(tmp_path, config):
    model = get_peft_model(load_model(str(save_random_model(tmp_path)), CPU)[0], config)
    assert all("plain LoRA" in why_builtin(model, engine) for engine in ("transformers", "vllm"))
