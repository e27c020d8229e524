"""The `transformers` engine, against the built-in one and against plain passes of the model."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import FalconMambaConfig, FalconMambaForCausalLM

from reflectgym import InputError
from reflectgym.envs import make_env
from reflectgym.errors import ReflectGymError
from reflectgym.inference.engines import continuous, varlen
from reflectgym.inference.engines.choice import why_builtin
from reflectgym.inference.footprint import cache_bytes_per_token, cache_room
from tests.models import (
    ARCHITECTURES,
    assert_same_gradient,
    assert_sampled_from,
    gradient,
    plain_logprobs,
    random_policy,
)
from tests.trainers.test_grpo import by_step, train


@pytest.fixture(scope="module")
def env():
    return make_env("toolworld", tools=5, train_tasks=3, max_steps=3)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "experts"])
def test_it_writes_the_greedy_episodes_of_the_built_in_engine(env, architecture):
    policy = random_policy(architecture, batch_size=2)
    policy.model.get_output_embeddings().bias.data.zero_()
    before = {name: value.clone() for name, value in policy.model.state_dict().items()}
    expected = policy.play(env, env.tasks)
    policy.settings = replace(policy.settings, engine="transformers")
    found = policy.play(env, env.tasks)
    assert [one.sequence() for one in found] == [one.sequence() for one in expected]
    assert [one.episode for one in found] == [one.episode for one in expected]
    assert_sampled_from(policy, found, 1)
    assert all(torch.equal(value, before[name]) for name, value in policy.model.state_dict().items())
    assert policy.describe()["engine"] == "transformers"


def test_a_models_own_decoding_settings_are_not_used_and_turns_end_at_the_limits(env):
    opening = len(random_policy().chat.opening(env.begin(env.tasks[0]).episode.prompt))
    policy = random_policy(temperature=0.7, engine="transformers", max_tokens=opening + 5)
    policy.model.generation_config.update(do_sample=True, top_k=2, top_p=0.5, repetition_penalty=2.0)
    state = torch.get_rng_state()
    rollouts = policy.play(env, env.tasks[:1] * 12)
    assert_sampled_from(policy, rollouts, 0.7)
    turns = [one.segments[0] for one in rollouts]
    assert {len(turn.sampled) for turn in turns if turn.cut} == {5}
    assert {turn.sampled[-1] for turn in turns if not turn.cut} == {policy.chat.end_of_turn}
    assert torch.equal(state, torch.get_rng_state())


def test_seeds_differ(env):
    policy = random_policy(temperature=1, engine="transformers")
    first, again, other = (policy.play(env, env.tasks[:1], seed)[0].sequence() for seed in (1, 1, 2))
    assert first == again != other


def test_a_later_turn_reads_only_what_is_new(env, monkeypatch):
    read, attend = [], varlen._attend
    monkeypatch.setattr(
        varlen, "_attend", lambda query, *rest: read.append(query.shape[1]) or attend(query, *rest)
    )
    (rollout,) = random_policy(engine="transformers").play(env, env.tasks[:1])
    assert len(rollout.segments) == 3
    assert 0 < sum(read) / 2 <= len(rollout.sequence().ids) + 3 * continuous.PAGE_TOKENS


def test_a_cache_that_is_too_small_for_the_batch_changes_no_probability(env, monkeypatch):
    monkeypatch.setattr(continuous, "cache_room", lambda _: 0)
    opening = len(random_policy().chat.opening(env.begin(env.tasks[0]).episode.prompt))
    policy = random_policy(
        temperature=1, engine="transformers", max_action_tokens=70, max_tokens=opening + 70
    )
    policy.model.get_output_embeddings().bias.data[policy.chat.end_of_turn] = -20
    rollouts = policy.play(env, env.tasks[:1] * 4)
    assert [len(one.segments[0].sampled) for one in rollouts] == [70] * 4
    assert_sampled_from(policy, rollouts, 1)


def test_rl_samples_from_each_steps_weights_and_gets_the_plain_gradient(tmp_path):
    policy = random_policy(engine="transformers")
    reports, (first, _) = train(tmp_path, policy, estimator=by_step, steps=2, learning_rate=0.05)
    start = random_policy()
    for group in (reports[0].rollouts[:4], reports[0].rollouts[4:]):
        for rollout, steps in zip(group, by_step([one.episode for one in group]), strict=True):
            by_token = torch.tensor([steps[s.step] for s in rollout.segments for _ in s.sampled])
            (-(by_token * plain_logprobs(start.model, rollout.sequence(), 0.9)).mean() / 8).backward()
    assert_same_gradient(gradient(start.model), first)
    with pytest.raises(AssertionError):
        assert_sampled_from(start, reports[1].rollouts, 0.9)


@pytest.mark.parametrize("temperature", [0, 1])
def test_output_that_is_not_finite_stops_the_run(env, temperature):
    policy = random_policy(temperature=temperature, engine="transformers")
    policy.model.get_output_embeddings().bias.data[0] = torch.nan
    with pytest.raises(ReflectGymError, match=r"not finite|nan"):
        policy.play(env, env.tasks)


def test_auto_takes_it_where_flash_attention_and_the_model_allow(monkeypatch):
    policy = random_policy()
    assert policy.engine.name == "builtin"
    monkeypatch.setattr(varlen, "has_flash_kernel", lambda _: True)
    assert policy.engine.name == "transformers"
    policy.model.config.layer_types = ["linear_attention", "full_attention"]
    assert policy.engine.name == "builtin"
    policy.settings = replace(policy.settings, engine="transformers")
    with pytest.raises(InputError, match="linear_attention layers"):
        policy.describe()
    team = random_policy()
    team.model.add_adapter("plan", team.model.peft_config["default"])
    assert team.engine.name == "builtin"


@pytest.mark.parametrize(
    ("architecture", "sizes"), [("neox", [16, 16]), ("gemma4", [16, 1024]), ("shared", [16, 16])]
)
def test_auto_passes_over_models_whose_cache_it_cannot_page(monkeypatch, architecture, sizes):
    monkeypatch.setattr(varlen, "has_flash_kernel", lambda _: True)
    policy = random_policy(architecture)
    assert policy.engine.name == "builtin"
    assert cache_bytes_per_token(policy.model) == 2 * 4 * sum(sizes)


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [("longrope", "rotary angles"), ("nemotron", "don't tell"), ("masked window", "don't tell")],
)
def test_auto_passes_over_models_that_it_would_get_wrong(monkeypatch, architecture, reason):
    monkeypatch.setattr(varlen, "has_flash_kernel", lambda _: True)
    policy = random_policy(architecture)
    assert policy.engine.name == "builtin" and reason in why_builtin(policy.model, "transformers")


def test_a_model_with_no_attention_needs_no_cache():
    model = FalconMambaForCausalLM(FalconMambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1))
    assert cache_bytes_per_token(model) == 0 and cache_room(model) > 10**9


def varlen_by_its_documentation(
    query, key, value, queries, keys, most, _, scale, window_size=(-1, -1), **options
):
    """A declared stand-in for the GPU's kernel. Rows that no sequence has hold NaN."""
    assert options.get("enable_gqa") or query.shape[1] == key.shape[1]
    assert queries.dtype == keys.dtype == torch.int32 and queries.diff().max() <= most
    output, (left, right) = torch.full_like(query, torch.nan), window_size
    for own, seen in zip(pairwise(queries.tolist()), pairwise(keys.tolist()), strict=True):
        back = torch.arange(seen[1] - own[1] + own[0], seen[1])[:, None] - torch.arange(*seen)
        visible = ((back >= 0) | (right < 0)) & ((back <= left) | (left < 0))
        tensors = (x[slice(*at)].transpose(0, 1) for x, at in ((query, own), (key, seen), (value, seen)))
        found = scaled_dot_product_attention(*tensors, visible, scale=scale, enable_gqa=True)
        output[slice(*own)] = found.transpose(0, 1)
    return output


@pytest.mark.parametrize("architecture", ["qwen3", "sliding"])
def test_what_a_gpu_asks_of_flash_attention_gives_the_models_probabilities(env, monkeypatch, architecture):
    monkeypatch.setattr(varlen, "has_flash_kernel", lambda _: True)
    monkeypatch.setattr(varlen, "varlen_attn", varlen_by_its_documentation)
    policy = random_policy(architecture, temperature=1)
    assert policy.engine.name == "transformers"
    assert_sampled_from(policy, policy.play(env, env.tasks), 1)
