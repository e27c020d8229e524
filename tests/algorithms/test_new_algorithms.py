"""PPO, Tree-GRPO, IGPO and distillation, against values that are worked out by hand."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from reflectgym import Action, Episode, InputError, Step, Task
from reflectgym.algorithms import IGPO, PPO, Batch, Distill, ReinforcePP, Rollout, Sampler, TreeGRPO
from reflectgym.algorithms.ppo import gae
from reflectgym.envs import make_env
from reflectgym.inference.tokens import Segment, TokenSequence
from reflectgym.trainers.rl.passes import padded
from tests.models import assert_same_gradient, byte_tokenizer, gradient, plain_logprobs, random_policy
from tests.trainers.test_grpo import train, world


def rollout(rewards, lengths=None, success=0, **info):
    """An episode with these rewards for its steps, which have so many tokens."""
    steps = [Step(Action(""), rewards={"answer": reward}) for reward in rewards]
    turns = [Segment([], [7] * n, [-1.0] * n, step) for step, n in enumerate(lengths or [1] * len(rewards))]
    return Rollout(
        Episode(Task("t", "?", ("gold",)), steps=steps, metrics={"success": success}), turns, info=info
    )


def batch_of(*groups, **passes):
    rollouts = [one for group in groups for one in group]
    turns = [[turn.step for turn in one.segments for _ in turn.sampled] for one in rollouts]
    mask = padded([[1] * len(row) for row in turns], "cpu")
    turns = padded(turns, "cpu", torch.long)
    return Batch(
        1, rollouts, 7 * mask, mask, turns, -mask, None, {}, list(groups), passes=SimpleNamespace(**passes)
    )


def whitened(rows):
    flat = torch.tensor([value for row in rows for value in row])
    return padded([(torch.tensor(row) - flat.mean()) / flat.std(correction=0) for row in rows], "cpu")


def test_gae_on_a_worked_example():
    # The errors are 0 + .9 * .6 - .5 = .04, then .2 + .9 * .8 - .6 = .32, then 1 - .8 = .2.
    expected = [0.04 + 0.45 * (0.32 + 0.45 * 0.2), 0.32 + 0.45 * 0.2, 0.2]
    assert gae([0, 0.2, 1], [0.5, 0.6, 0.8], gamma=0.9, lambda_=0.5) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("level", "advantages", "decisions"),
    [
        # The errors are -.2, 0 and .2 in the first episode. Each passes a quarter of itself back.
        ("token", [[-0.1875, 0.05, 0.2], [-0.3]], [[1, 1, 1], [1, 0, 0]]),
        # The first turn's error is .2 + .5 * .8 - .5, and its second token's value is never read.
        ("turn", [[0.15, 0.15, 0.2], [-0.3]], [[1, 0, 1], [1, 0, 0]]),
    ],
)
def test_ppos_advantages_over_tokens_and_over_turns(level, advantages, decisions):
    values = torch.tensor([[0.5, 0.6, 0.8], [0.3, 0, 0]])
    batch = batch_of([rollout([0.2, 1], [2, 1])], [rollout([0])], details=lambda *_: values[..., None])
    algo = PPO(level=level, gamma=0.5, lambda_=0.5)
    algo.critic = None
    assert torch.allclose(batch.rewards, torch.tensor([[0, 0.2, 1], [0, 0, 0]]))
    assert torch.allclose(algo.advantages(batch), whitened(advantages), atol=1e-5)
    assert torch.allclose(
        batch.extras["value_weights"], torch.tensor(decisions) * 4 / sum(map(sum, decisions))
    )
    assert torch.allclose(batch.extras["value_targets"], padded(advantages, "cpu") + values)


@pytest.mark.parametrize(("architecture", "micro_batch"), [("llama", 8), ("llama", 2), ("sliding", 4)])
def test_ppos_gradient_is_the_policys_plus_a_share_of_the_value_loss(tmp_path, architecture, micro_batch):
    head, critics, found_by_critic = torch.linspace(-0.1, 0.1, 32), [], []

    @dataclass
    class Linear(PPO):
        def setup(self, run):
            self.critic = run.trainable(torch.nn.Linear(run.hidden_size, 1, bias=False), 0.01)
            self.critic.weight.data[0] = head
            self.critic.weight.register_hook(found_by_critic.append)
            critics.append(self.critic)

    algo = Linear(value_weight=0.25)
    (report,), (found,) = train(tmp_path, random_policy(architecture), algo=algo, micro_batch=micro_batch)
    model, weight, rows = random_policy(architecture).model, head.clone().requires_grad_(), []
    for one in report.rollouts:
        sequence, steps = one.sequence(), one.episode.steps
        states = model(input_ids=torch.tensor([sequence.ids]), output_hidden_states=True).hidden_states[-1]
        to_come = [
            sum(sum(s.rewards.values()) for s in steps[t.step :]) for t in one.segments for _ in t.sampled
        ]
        errors = torch.tensor(to_come) - states[0, torch.tensor(sequence.trained) - 1] @ weight
        rows.append((plain_logprobs(model, sequence, 0.9), errors))
    logprobs, errors = map(torch.cat, zip(*rows, strict=True))
    advantages = (errors - errors.mean()).detach() / errors.detach().std(correction=0)
    (-(advantages * logprobs).mean() + 0.25 * 0.5 * errors.square().mean()).backward()
    assert_same_gradient(gradient(model), found)
    assert_same_gradient(weight.grad / 0.25, sum(found_by_critic)[0])
    # Adam's first step moves each weight by the learning rate.
    assert torch.allclose(critics[0].weight[0], head - 0.01 * weight.grad.sign(), atol=1e-5)
    assert report.metrics["algo/value_loss"] == pytest.approx(0.5 * errors.square().mean().item(), rel=1e-4)


def test_tree_grpo_adds_the_advantage_within_a_tree_to_that_across_trees():
    group = [rollout([reward], tree=tree) for tree, reward in [(0, 1), (0, 0), (1, 1), (1, 1)]]
    # Across, the mean is .75 and the deviation .5. Within the first tree they are .5 and .707.
    expected = [0.5 + 0.5**0.5, -1.5 - 0.5**0.5, 0.5, 0.5]
    assert TreeGRPO().advantages(batch_of(group)) == pytest.approx(expected, abs=1e-3)


def test_a_branch_keeps_its_trunks_tokens_and_only_its_own_are_counted(tmp_path):
    (report,), (found,) = train(tmp_path, random_policy(), algo=TreeGRPO(), group_size=6)
    groups, model = report.drawn.batch.groups, random_policy().model
    assert [[leaf.info["tree"] for leaf in group] for group in groups] == [[0, 0, 0, 1, 1, 1]] * 2
    shared = 0
    for trunk, *branches in (group[at : at + 3] for group in groups for at in (0, 3)):
        for branch in branches:
            kept = branch.shared_steps
            assert branch.segments[:kept] == trunk.segments[:kept]
            assert branch.episode.steps[:kept] == trunk.episode.steps[:kept]
            assert branch.segments[kept].sampled != trunk.segments[kept].sampled
            shared += sum(len(turn.sampled) for turn in branch.segments[:kept])
    rollouts = report.drawn.batch.rollouts
    tokens = sum(len(one.sequence().trained) for one in rollouts)
    assert shared and report.metrics["sampled_tokens"] == tokens - shared
    for one, advantage in zip(rollouts, TreeGRPO().advantages(report.drawn.batch), strict=True):
        (-advantage * plain_logprobs(model, one.sequence(), 0.9).sum() / tokens).backward()
    assert_same_gradient(gradient(model), found)


def test_a_branch_starts_where_a_tool_first_answers_differently():
    env = make_env("toolworld", tools=5, train_tasks=4, max_steps=4)
    sampler = Sampler(random_policy(temperature=1), env, 2, 0)
    ((trunk,),) = sampler.play(env.tasks[:1])
    assert sampler.branch([(trunk, 3)])[0].shared_steps == 3
    trunk.segments[2] = replace(trunk.segments[2], context=[*trunk.segments[2].context, 0])
    assert sampler.branch([(trunk, 3)])[0].shared_steps == 2


def test_trees_must_divide_the_group(tmp_path):
    with pytest.raises(InputError, match=r"multiple of algo\.trees=3"):
        train(tmp_path, random_policy(), algo=TreeGRPO(trees=3))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        # The gains 2, 0 and 1 standardise to ±1.225 and 0, and the returns 1 and 0 to ±1.
        ({}, [[1.0, -0.2247, 1.0], [-1.0, -1.0]]),
        ({"gamma": 0.5}, [[0.8624, -0.7247, 1.0], [-0.5, -1.0]]),
        # Together, the five have a mean of .8 and a deviation of .748.
        ({"pooling": "joint"}, [[0.8018, -0.8018, 0.2673], [-0.8018, -1.0690]]),
    ],
)
def test_igpos_advantages_on_a_worked_example(changes, expected):
    group = [rollout([0, 0, 1]), rollout([0, 0])]
    batch = batch_of(group, continuation=lambda *_: None, mean_logprobs=lambda _: [-4, -2, -2, -4, -3])
    assert IGPO(**changes).advantages(batch) == [pytest.approx(row, abs=1e-3) for row in expected]


def test_igpos_belief_is_the_gold_answers_mean_log_probability_before_each_step(tmp_path):
    (report,), _ = train(tmp_path, random_policy(), algo=IGPO())
    policy, gains = random_policy(), []
    for one in report.rollouts:
        lead, gold = (
            policy.chat.tokenizer.encode(text) for text in ("<answer>", one.episode.task.answers[0])
        )
        beliefs = []
        for turn in one.segments:
            ids = turn.context + lead + gold
            scored = TokenSequence(ids, list(range(len(ids) - len(gold), len(ids))))
            beliefs.append(plain_logprobs(policy.model, scored).mean().item())
        gains.append(beliefs[1] - beliefs[0])
    assert report.metrics["algo/information_gain"] == pytest.approx(sum(gains) / 8, abs=1e-5)


def test_distillations_gradient_is_the_sampled_reverse_kls(tmp_path):
    teacher, algo = random_policy("qwen2"), Distill(teacher="any")
    (report,), (found,) = train(tmp_path, random_policy(), algo=algo, loader=lambda _: teacher, micro_batch=2)
    model = random_policy().model
    own, taught = (
        torch.cat([plain_logprobs(which, one.sequence(), 0.9) for one in report.rollouts])
        for which in (model, teacher.model)
    )
    ((own - taught).detach() * own).mean().backward()
    assert_same_gradient(gradient(model), found)
    assert report.metrics["algo/teacher_kl"] == pytest.approx((own - taught).mean().item(), abs=1e-4)


def test_dgpo_pulls_toward_the_teacher_in_failed_episodes_only():
    group = [rollout([1], [2], success=1), rollout([0], [2])]
    teachers = torch.tensor([[-3.0, -3.0], [-2.0, -0.5]])
    batch = batch_of(group, logprobs=lambda *_: teachers, details=lambda *_: torch.zeros(2, 2, 1))
    algo = Distill(teacher="any", dgpo=True, teacher_weight=0.1)
    algo.critic = algo.teacher_policy = None
    # The failed episode's tokens earn .1 * (-2 + 1) and .1 * (-.5 + 1).
    assert torch.allclose(algo.advantages(batch), whitened([[1, 1], [-0.05, 0.05]]), atol=1e-5)


def test_a_teacher_with_another_tokenizer_is_refused(tmp_path):
    teacher = random_policy()
    teacher.chat.tokenizer = byte_tokenizer(plain_tokens=["word"])
    with pytest.raises(InputError, match="another tokenizer"):
        train(tmp_path, random_policy(), world(), algo=Distill(teacher="any"), loader=lambda _: teacher)


def test_reinforce_pp_whitens_over_tokens():
    # Three tokens have a return of 1 and one has 0, so the mean is .75 and the deviation .433.
    found = ReinforcePP().advantages(batch_of([rollout([1], [3])], [rollout([0])]))
    assert torch.allclose(found, torch.tensor([[3**-0.5] * 3, [-(3**0.5), 0, 0]]))
