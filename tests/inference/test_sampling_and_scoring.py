"""The built-in engine and the scoring of tokens, against plain passes of the model."""

from dataclasses import replace

import pytest
import torch

from reflectgym import RewardError, Stop
from reflectgym.envs import make_env
from reflectgym.inference import scoring
from reflectgym.inference.attention import is_packed
from reflectgym.inference.cpu import linear, patching
from reflectgym.inference.cpu.attention import BLOCK
from reflectgym.inference.cpu.halves import halves_product, packed_halves
from reflectgym.inference.cpu.patching import training_kernels
from reflectgym.inference.engines import decoders
from reflectgym.inference.models import add_lora
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.settings import LoraSettings
from reflectgym.inference.tokens import TokenSequence
from reflectgym.policies.local import load_policy
from reflectgym.policies.settings import PolicySettings
from tests.models import (
    ARCHITECTURES,
    assert_same_gradient,
    gradient,
    plain_logprobs,
    random_policy,
    save_random_model,
)


@pytest.fixture(scope="module")
def env():
    return make_env("toolworld", tools=5, train_tasks=3, max_steps=3)


def groups(env, size=3):
    return [task for task in env.tasks for _ in range(size)]


def sampled(rollouts):
    return [[segment.sampled for segment in rollout.segments] for rollout in rollouts]


def tokens_read(policy):
    counts = []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: counts.append(ids[0].numel())
    )
    return counts


def published_in_16_bits(policy):
    for name, weight in policy.model.named_parameters():
        weight.data = weight.data if "lora_" in name else weight.data.bfloat16().float()


@pytest.fixture
def fresh_memory_holds_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("fresh_memory_holds_nan")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("machine", ["mkl", "onednn", "halves", "gpu"])
def test_sampling_and_scoring_agree_with_a_plain_pass(env, monkeypatch, architecture, machine):
    monkeypatch.setattr(linear, "MKL_LEADS", machine == "mkl")
    if machine in ("onednn", "halves"):
        monkeypatch.setattr(linear, "LEAST_PACKED_SIZE", 0)
    if machine == "gpu":
        monkeypatch.setattr(patching, "suits_onednn", lambda _: False)
        monkeypatch.setattr(scoring, "suits_tree_attention", lambda *_: False)
        monkeypatch.setattr(decoders, "CPU_RESERVE", 0)
    policy = random_policy(architecture, temperature=0.8, batch_size=4)
    for weight in policy.model.parameters():
        if weight.dim() == 1:  # norms and biases start at values that would hide their misuse
            weight.data += 0.2 * torch.randn_like(weight)
    if machine == "halves":
        published_in_16_bits(policy)
    assert is_packed(policy.model) == (architecture != "sliding")
    rollouts = policy.play(env, groups(env, 2))
    sequences = [rollout.sequence() for rollout in rollouts]
    assert len({len(sequence.ids) for sequence in sequences}) > 2
    assert min(len(sequence.ids) for sequence in sequences) > 2 * BLOCK
    plain = torch.cat([plain_logprobs(policy.model, sequence, 0.8) for sequence in sequences])
    with training_kernels(policy.model):
        fast = score_tokens(policy.model, sequences, 0.8)
    recorded = torch.tensor([value for r in rollouts for segment in r.segments for value in segment.logprobs])
    assert torch.allclose(recorded, plain, atol=1e-4)
    assert torch.allclose(fast, plain, atol=1e-4)

    weights = torch.linspace(-1, 1, len(plain))
    (weights * plain).sum().backward()
    expected = gradient(policy.model)
    (weights * fast).sum().backward()
    assert_same_gradient(expected, gradient(policy.model))


@pytest.mark.parametrize("targets", [[], ["up_proj", "k_proj"]])
def test_sequences_that_repeat_contain_or_share_nothing_score_as_they_do_alone(targets):
    policy = random_policy()
    policy.model = policy.model.unload()
    policy.model = add_lora(policy.model, LoraSettings(rank=2, targets=targets), seed=0)
    stem = [5, 6, 7, 8]
    tails = [[9, 3, 4], [9], [9, 3, 4], [9, 2, 2, 1], [1, 1], [9, 3, 5, 6, 7]]
    sequences = [TokenSequence(stem + tail, list(range(3, len(stem + tail)))) for tail in tails]
    sequences += [TokenSequence([4, 5], [1]), TokenSequence([9, 6, 7], [1, 2])]
    plain = torch.cat([plain_logprobs(policy.model, sequence) for sequence in sequences])
    weights = torch.linspace(-1, 2, len(plain))
    (weights * plain).sum().backward()
    expected = gradient(policy.model)
    with training_kernels(policy.model):
        fast = score_tokens(policy.model, sequences)
        (weights * fast).sum().backward()
    assert torch.allclose(fast, plain, atol=1e-4)
    assert_same_gradient(expected, gradient(policy.model))


@pytest.mark.parametrize(("most_copied", "merges"), [(patching.MAX_COPIED_PARAMETERS, 14), (0, 0)])
def test_sampling_within_training_merges_a_lora_at_most_once(env, monkeypatch, most_copied, merges):
    policy, merged, factors = random_policy(temperature=1), [], linear._factors
    monkeypatch.setattr(patching, "MAX_COPIED_PARAMETERS", most_copied)
    monkeypatch.setattr(linear, "_factors", lambda layer, name: merged.append(layer) or factors(layer, name))
    with training_kernels(policy.model.train()):
        inside = sampled(policy.play(env, env.tasks))
    assert len(merged) == merges
    assert inside == sampled(random_policy(temperature=1).play(env, env.tasks))


def test_a_loaded_model_keeps_its_faster_passes_when_its_mode_changes(tmp_path):
    model = load_policy(str(save_random_model(tmp_path)), PolicySettings(device="cpu")).model
    with training_kernels(model):
        forwards = [block.forward for block in model.modules()]
        assert "forward" in vars(model.lm_head)
        assert [block.forward for block in model.train().eval().modules()] == forwards


def test_episodes_that_stay_alike_cost_as_much_as_one(env):
    policy = random_policy(draft_tokens=4)
    counts = tokens_read(policy)
    (alone,), cost = sampled(policy.play(env, env.tasks[:1])), sum(counts)
    assert sampled(policy.play(env, env.tasks[:1] * 5)) == [alone] * 5
    assert sum(counts) == 2 * cost


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="only x86 has the kernel")
def test_weights_are_packed_once_and_never_used_after_they_change_or_where_they_would_round():
    layer, rows = torch.nn.Linear(64, 32).requires_grad_(False), torch.randn(3, 64)
    assert packed_halves([layer]) is None
    layer.weight.data = layer.weight.bfloat16().float()
    assert (first := packed_halves([layer])) is packed_halves([layer]) is not None
    layer.weight.data[5] *= 2  # torch does not count this change
    assert packed_halves([layer]) is not first
    assert torch.allclose(halves_product(rows, packed_halves([layer])), rows @ layer.weight.T, atol=1e-5)
    layer.weight.data[0, 0] = 2.0**20
    assert packed_halves([layer]) is None


def test_a_model_that_takes_the_plain_path_says_so(capsys):
    random_policy("sliding")
    assert "plain path" in capsys.readouterr().err


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_tokens_are_those_of_generate(env, architecture):
    policy = random_policy(architecture, draft_tokens=4)
    policy.model.get_output_embeddings().bias.data.zero_()
    for segment in policy.play(env, env.tasks)[1].segments:
        ids = torch.tensor([segment.context])
        expected = policy.model.generate(
            input_ids=ids, max_new_tokens=8, do_sample=False, eos_token_id=policy.chat.end_of_turn
        )
        assert expected[0, ids.shape[1] :].tolist() == segment.sampled


def test_sampled_ids_are_never_encoded_again(env):
    policy = random_policy(temperature=1)
    tokenizer = policy.chat.tokenizer
    policy.model.get_output_embeddings().bias.data[tokenizer.convert_tokens_to_ids(["a", "b"])] = 7
    rollouts = policy.play(env, groups(env))
    turns = [turn for episode in sampled(rollouts) for turn in episode]
    assert any(tokenizer.encode(tokenizer.decode(turn), add_special_tokens=False) != turn for turn in turns)
    for rollout, episode in zip(rollouts, sampled(rollouts), strict=True):
        sequence = rollout.sequence()
        assert [sequence.ids[position] for position in sequence.trained] == [
            t for turn in episode for t in turn
        ]


def test_everything_stays_aligned_wherever_the_token_budget_cuts(env):
    opening = len(random_policy().chat.opening(env.begin(env.tasks[0]).episode.prompt))
    for budget in (0, 1, 3, 60, 150, 153):
        policy = random_policy(temperature=1, max_tokens=opening + budget)
        for rollout in policy.play(env, [env.tasks[0]] * 3):
            sequence = rollout.sequence()
            assert (rollout.episode.stop, rollout.episode.metrics["success"]) == (Stop.TOKEN_BUDGET, 0)
            assert len(sequence.ids) <= opening + budget
            assert len(rollout.segments) == len(rollout.episode.steps)
            if budget:
                recorded = torch.tensor([value for segment in rollout.segments for value in segment.logprobs])
                assert torch.allclose(recorded, plain_logprobs(policy.model, sequence), atol=1e-4)


def test_the_cache_is_kept_across_turns_and_a_shared_prompt_is_read_once(env):
    policy = random_policy(temperature=1)
    counts = tokens_read(policy)
    rollouts = policy.play(env, [env.tasks[0]] * 4)
    prompt = len(rollouts[0].segments[0].context)
    distinct = prompt + sum(len(rollout.sequence().ids) - prompt for rollout in rollouts)
    assert sum(counts) <= distinct
    counts.clear()
    score_tokens(policy.model, [rollout.sequence() for rollout in rollouts])
    assert sum(counts) <= distinct


def test_logits_are_bounded_and_splitting_them_changes_nothing(env, monkeypatch):
    policy = random_policy(temperature=1)
    sequences = [rollout.sequence() for rollout in policy.play(env, groups(env))]
    score_tokens(policy.model, sequences).sum().backward()
    expected = gradient(policy.model)
    limit, sizes, saved = 30 * policy.model.config.vocab_size, [], []
    monkeypatch.setitem(scoring.MAX_LOGITS, "cpu", limit)
    policy.model.get_output_embeddings().register_forward_hook(lambda *args: sizes.append(args[2].numel()))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        total = score_tokens(policy.model, sequences).sum()
    total.backward()
    assert max(sizes) <= limit < sum(sizes)
    assert sum(saved) <= limit
    assert_same_gradient(expected, gradient(policy.model))


def test_a_seed_repeats_the_samples_at_any_batch_size_and_a_group_still_differs(env):
    first, again, other = (
        sampled(random_policy(temperature=1, batch_size=size).play(env, groups(env), seed))
        for size, seed in ((9, 1), (2, 1), (9, 2))
    )
    assert first == again != other
    assert first[0] != first[1]


def test_one_broken_episode_is_recorded_and_the_rest_go_on(env, monkeypatch):
    policy, encode = random_policy(temperature=1), random_policy().chat.opening

    def opening(prompt):
        if "BROKEN" in prompt:
            raise ValueError("can't encode")
        return encode(prompt)

    monkeypatch.setattr(policy.chat, "opening", opening)
    rollouts = policy.play(env, [env.tasks[0], replace(env.tasks[1], question="BROKEN"), env.tasks[2]])
    assert [rollout.episode.error for rollout in rollouts] == [None, "ValueError: can't encode", None]
    assert rollouts[2].episode.stop


def test_a_broken_reward_stops_the_run():
    env = make_env("toolworld", train_tasks=1, rewards={"mine": {"function": lambda _: 1 / 0}})
    with pytest.raises(RewardError):
        random_policy().play(env, env.tasks)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("batch_size", [2, 9])
def test_drafts_save_passes_and_change_no_token(env, temperature, batch_size):
    def play(draft_tokens):
        policy = random_policy(
            temperature=temperature, batch_size=batch_size, draft_tokens=draft_tokens, max_action_tokens=30
        )
        # Few tokens are likely, so that guesses are often right and often wrong.
        policy.model.get_output_embeddings().bias.data[[70, 71]] = torch.tensor([8.5, 7.0])
        passes = tokens_read(policy)
        rollouts = policy.play(env, groups(env))
        return sampled(rollouts), [v for r in rollouts for s in r.segments for v in s.logprobs], len(passes)

    (tokens, logprobs, passes), (drafted, drafted_logprobs, fewer) = play(0), play(6)
    assert drafted == tokens
    assert drafted_logprobs == pytest.approx(logprobs, abs=1e-4)
    assert fewer < passes


@pytest.mark.parametrize("targets", [[], ["v_proj"]])
def test_a_shallow_lora_leaves_the_lower_layers_bare(targets):
    policy = random_policy()
    policy.model = policy.model.unload()
    policy.model = add_lora(policy.model, LoraSettings(depth=0.5, targets=targets), seed=0)
    trained = [name for name, weight in policy.model.named_parameters() if weight.requires_grad]
    assert len(trained) == 2 * (len(targets) or 7) and all(".layers.1." in name for name in trained)
