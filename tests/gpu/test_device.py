"""The arithmetic on the device, against plain passes in float32 on the CPU."""

from dataclasses import replace

import pytest
import torch

from reflectgym.cli.main import main
from reflectgym.envs import make_env
from reflectgym.experiment.doctor import memory
from reflectgym.experiment.layers import load_config
from reflectgym.inference.attention import attend_without_mask
from reflectgym.inference.engines import continuous, varlen
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.tokens import TokenSequence
from tests.cli.commands import command
from tests.models import gradient, plain_logprobs, random_policy, save_random_model

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}  # the mean over tokens


@pytest.fixture(scope="module")
def env():
    return make_env("toolworld", tools=5, train_tasks=3, max_steps=3)


def on_device(device, architecture="llama", dtype="float32", **settings):
    """It has the weights of the CPU's policy. As in a real run, its LoRA stays in float32."""
    policy = random_policy(architecture, **settings)
    for name, weight in policy.model.named_parameters():
        weight.data = weight.data if "lora_" in name else weight.data.to(getattr(torch, dtype))
    policy.model.to(device)
    return policy


def reference(query, key, value, window=None):
    """Heads come first. The queries are the last of the keys' tokens."""
    query, key, value = (one.float().cpu() for one in (query, key, value))
    key, value = (one.repeat_interleave(len(query) // len(key), 0) for one in (key, value))
    back = torch.arange(key.shape[1])[-query.shape[1] :, None] - torch.arange(key.shape[1])
    hidden = (back < 0) | (back >= (window or torch.inf))
    return (0.2 * query @ key.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ value


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("queries", [[1, 1, 1, 0], [5, 1, 20, 0]], ids=["decoding", "reading"])
def test_attention_over_sequences_that_lie_end_to_end(device, queries, window):
    keys = [9, 300, 20, 0]  # the empty sequence is padding
    query, key, value = (
        torch.randn(1, sum(lengths), heads, 64, device=device, dtype=torch.bfloat16).transpose(1, 2)
        for lengths, heads in ((queries, 4), (keys, 2), (keys, 2))
    )
    starts = [torch.tensor([0, *one], device=device).cumsum(0).int() for one in (queries, keys)]
    found, _ = varlen._attention(
        *(None, query, key, value, None),
        cu_seq_lens_q=starts[0],
        cu_seq_lens_k=starts[1],
        max_length_q=max(queries),
        max_length_k=1024,
        scaling=0.2,
        sliding_window=window,
    )
    pieces = zip(query[0].split(queries, 1), key[0].split(keys, 1), value[0].split(keys, 1), strict=True)
    expected = torch.cat([reference(*piece, window) for piece in list(pieces)[:-1]], 1)
    assert torch.allclose(found[0, : sum(queries)].transpose(0, 1).float().cpu(), expected, atol=0.03)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_to_a_prefix(device, dtype):
    query, key, value = (
        torch.randn(*shape, 64, device=device, dtype=dtype) for shape in ((4, 7), (2, 30), (2, 30))
    )
    found = attend_without_mask(query, key, value, 0.2).float().cpu()
    assert torch.allclose(found, reference(query, key, value), atol=0.03)


@pytest.mark.parametrize("architecture", ["qwen3", "sliding"])
@pytest.mark.parametrize("engine", ["builtin", "transformers"])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_sampling_scoring_and_the_gradient(device, env, architecture, engine, dtype):
    policy = on_device(device, architecture, dtype, temperature=0.8, engine=engine, batch_size=4)
    rollouts = policy.play(env, [task for task in env.tasks for _ in range(2)])
    sequences, model = [one.sequence() for one in rollouts], random_policy(architecture).model
    expected = torch.cat([plain_logprobs(model, sequence, 0.8) for sequence in sequences])
    sampled = torch.tensor([value for one in rollouts for turn in one.segments for value in turn.logprobs])
    scored = score_tokens(policy.model, sequences, 0.8).cpu()
    assert (sampled - expected).abs().mean() < TOLERANCE[dtype]
    assert (scored - expected).abs().mean() < TOLERANCE[dtype]
    (expected.sum() + scored.sum()).backward()
    wanted = gradient(model)
    assert (gradient(policy.model).cpu() - wanted).norm() < 4 * TOLERANCE[dtype] * wanted.norm()


def test_both_engines_write_the_same_greedy_episodes(device, env):
    policy = on_device(device, engine="builtin")
    policy.model.get_output_embeddings().bias.data.zero_()
    expected = [one.sequence() for one in policy.play(env, env.tasks)]
    policy.settings = replace(policy.settings, engine="transformers")
    assert [one.sequence() for one in policy.play(env, env.tasks)] == expected


def test_the_default_engine_replays_cuda_graphs_and_gives_its_memory_back(gpu, env, monkeypatch):
    policy, replays, replay = on_device(gpu, dtype="bfloat16"), [], torch.cuda.CUDAGraph.replay
    policy.model.get_output_embeddings().bias.data.zero_()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    assert isinstance(policy.engine, continuous.TransformersEngine)
    held = []
    for _ in range(3):
        policy.play(env, env.tasks)
        held.append(torch.cuda.memory_allocated())
    assert replays and held[2] <= held[1]


def test_the_estimate_of_memory_covers_a_real_pass(gpu):
    policy = on_device(gpu, dtype="bfloat16")
    config = load_config({"profile": "gpu", "train.gradient_checkpointing": "false", "warmup.episodes": "0"})
    fixed, each = memory.estimate(policy, config, most_steps=1, total=0).updating
    sequences = [TokenSequence([first] * 4096, list(range(4088, 4096))) for first in range(4)]
    score_tokens(policy.model, sequences[:1]).sum().backward()  # this makes the libraries' workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    score_tokens(policy.model, sequences).sum().backward()
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / (fixed + each * 4096) < memory.SLACK


def test_a_whole_run_under_the_gpu_profile(device, tmp_path, capsys):
    settings = [f"model={save_random_model(tmp_path / 'model')}", "profile=gpu", f"policy.device={device}"]
    settings += ["policy.engine=transformers", "env.tools=5", "env.max_steps=4", "policy.max_action_tokens=4"]
    settings += ["warmup.episodes=4", "warmup.batch_size=2", "train.steps=2", "train.tasks_per_step=1"]
    settings += ["eval.limit=2", "rewards.mine.function=tests.helpers:uneven_reward"]
    main(["doctor", *settings])
    assert "ok       Gap" in capsys.readouterr().out
    results = command("train", tmp_path / "run", *settings)
    assert list(results["stages"]) == ["untrained", "warm_start", "correction", "rl"]
    assert (results["protocol"]["engine"], results["protocol"]["training"]["rl_episodes"]) == (
        "transformers",
        16,
    )
    assert device == "cpu" or not torch.backends.cuda.cudnn_sdp_enabled()
