"""Every estimator on a worked example."""

from itertools import product
from math import prod

import pytest

from reflectgym import InputError
from reflectgym.actions import Action
from reflectgym.algorithms import advantages
from reflectgym.episode import Episode, Step, Task

HALF_ROOT = 0.5**0.5  # either of two values, standardised


def episode(*rewards, seen="abc", success=0):
    """A reward is a number, or a number for each module."""
    steps = [
        Step(Action(""), observation=text, rewards=reward if isinstance(reward, dict) else {"answer": reward})
        for reward, text in zip(rewards, seen, strict=False)
    ]
    return Episode(Task("", ""), steps=steps, metrics={"success": success})


def near(found, expected):
    return len(found) == len(expected) and all(
        one == pytest.approx(other, abs=2e-3) for one, other in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [[-1], [0, 0], [1]]),
        ("centred", [[-2], [0, 0], [2]]),
        ("leave_one_out", [[-3], [0, 0], [3]]),
        ("returns", [[0], [2, 2], [4]]),
        ("successes", [[0], [0, 0], [1]]),
        # To come: 0; 1.5 and 1; 4. No other episode has a second step.
        ("turn_credit", [[-2.75], [-0.5, 1], [3.25]]),
        ("turn_grpo", [[-1.2495], [-0.2272, 0.4544], [1.4767]]),
    ],
)
def test_three_episodes_with_returns_of_0_2_and_4(name, expected):
    group = [episode(0), episode(1, 1), episode(4, success=1)]
    assert near(advantages.find_estimator(name, 0.5, {})(group), expected)


def test_gdpo_keeps_a_small_reward_from_being_drowned():
    group = [episode({"answer": 1, "format": 0}), episode({"answer": 0.9, "format": 0.5})]
    assert near(advantages.grpo(group), [[-HALF_ROOT], [HALF_ROOT]])
    weights = {"answer": 1, "format": 0.5, "unused": 0}
    assert near(advantages.gdpo(group, weights), [[HALF_ROOT / 2], [-HALF_ROOT / 2]])


def test_gigpo_compares_steps_that_follow_the_same_observation_at_any_time():
    group = [episode(1, seen="z"), episode(0, 1, seen="xz"), episode(0, 1, 0, seen="yxz")]
    # The returns are equal. After "x", one episode has 1 to come and the other 0.
    assert near(advantages.gigpo(group, gamma=1), [[0], [0, HALF_ROOT], [0, 0, -HALF_ROOT]])
    assert near([steps[:1] for steps in advantages.gigpo(group, gamma=0.5)], [[1.155], [-0.577], [-0.577]])


def test_the_batch_is_standardised_over_episodes_whatever_their_length():
    assert near(advantages.normalise_batch([[0], [2, 2, 2], [4]]), [[-1], [0, 0, 0], [1]])
    assert advantages.normalise_batch([[3], [3, 3]]) == [[0], [0, 0]]


@pytest.mark.parametrize("name", sorted(advantages.ESTIMATORS.keys() - {"returns", "successes"}))
def test_episodes_that_are_alike_have_no_advantage(name):
    estimator = advantages.find_estimator(name, 0.9, {"answer": 1})
    assert estimator([episode(0.1 + 0.2, 1), episode(0.3, 1)]) == [[0, 0], [0, 0]]


def test_turn_credit_gives_the_exact_gradient_when_the_policy_chooses_when_to_stop():
    """It goes on with chance `p`, and then answers rightly with chance `q`. All groups of three count."""
    p, q = 0.3, 0.6
    ways = [  # the rewards, the chance, and each step's derivative of its log-chance by its logit
        ([0.4], 1 - p, [-p]),
        ([0.1, 1.0], p * q, [1 - p, 1 - q]),
        ([0.1, 0.0], p * (1 - q), [1 - p, -q]),
    ]
    expected = [0.0, 0.0]
    for group in product(ways, repeat=3):
        credits = advantages.turn_credit([episode(*rewards) for rewards, *_ in group], gamma=1)
        for (*_, slopes), steps in zip(group, credits, strict=True):
            for step, (slope, credit) in enumerate(zip(slopes, steps, strict=True)):
                expected[step] += prod(way[1] for way in group) * slope * credit / 3
    assert expected == pytest.approx([p * (1 - p) * (0.1 + q - 0.4), p * q * (1 - q)])


@pytest.mark.parametrize(
    ("name", "message"), [("gigp", "Did you mean gigpo"), ("operator:add", "callable with a list")]
)
def test_an_estimator_that_cannot_be_used_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        advantages.find_estimator(name, 1, {})
