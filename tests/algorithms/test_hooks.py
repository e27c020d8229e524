"""What a subclass can change, and what it is told when it goes wrong."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch

from reflectgym import InputError, Task, batched
from reflectgym.algorithms import GRPO, History, Outcome
from reflectgym.algorithms.history import Schedule
from reflectgym.experiment.layers import load_config
from reflectgym.inference import scoring
from reflectgym.trainers.rl.hooks import Hooks, packed, unpacked
from reflectgym.trainers.rl.rehearsal import rehearse
from tests.algorithms.test_new_algorithms import batch_of, rollout
from tests.models import assert_same_gradient, gradient, random_policy
from tests.trainers.test_grpo import SMALL, train, world


def plain_entropies(model, sequence):
    logits = model(input_ids=torch.tensor([sequence.ids])).logits[0, torch.tensor(sequence.trained) - 1]
    return torch.distributions.Categorical(logits=logits / 0.9).entropy()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], [[1, 1, 1], [2, 0, 0]]),
        (torch.tensor([1, 2]), [[1, 1, 1], [2, 0, 0]]),
        ([[1, 2], [3]], [[1, 1, 2], [3, 0, 0]]),
        ([[1, 2, 3], 4], [[1, 2, 3], [4, 0, 0]]),
        (torch.tensor([[1, 2, 3], [4, torch.nan, 6]]), [[1, 2, 3], [4, 0, 0]]),
    ],
)
def test_an_advantage_is_an_episodes_a_steps_or_a_tokens(values, expected):
    assert batch_of([rollout([0, 0], [2, 1]), rollout([0])]).per_token(values).tolist() == expected


@pytest.mark.parametrize(
    "changes", [{"micro_batch": 2}, {"micro_batch": 8}, {"gradient_checkpointing": True}]
)
def test_a_loss_of_its_own_reaches_groups_with_no_advantage(tmp_path, monkeypatch, changes):
    seen = []

    class Exploring(GRPO):
        def advantages(self, batch):
            seen.append(batch.entropies[batch.mask > 0])
            return super().advantages(batch)

        def loss(self, batch):
            self.log("entropy", entropy := batch.mean(batch.entropies))
            return super().loss(batch) - entropy

    monkeypatch.setitem(scoring.MAX_LOGITS, "cpu", 5000)
    (report,), (found,) = train(tmp_path, random_policy(), world(lambda _: 0.5), algo=Exploring(), **changes)
    model = random_policy().model
    entropies = torch.cat([plain_entropies(model, one.sequence()) for one in report.rollouts])
    (-entropies.mean()).backward()
    assert report.metrics["zero_advantage_groups"] == 1
    assert_same_gradient(gradient(model), found)
    assert torch.allclose(seen[0], entropies, atol=1e-4)
    assert report.metrics["algo/entropy"] == pytest.approx(entropies.mean().item(), rel=1e-4)


def test_a_setting_that_the_algorithm_changes_takes_effect(tmp_path):
    class Tightening(GRPO):
        def next_tasks(self, history):
            self.epsilon = 100 if history.step == 1 else 0
            return super().next_tasks(history)

    reports, _ = train(tmp_path, random_policy(), algo=Tightening(), steps=2, updates_per_step=2)
    assert [report.metrics["clip_ratio"] > 0 for report in reports] == [False, True]


def test_a_budget_of_tokens_ends_rl_with_the_step_that_reaches_it(tmp_path):
    reports, _ = train(tmp_path, random_policy(), steps=9, tokens=200)
    *earlier, last = (report.metrics["sampled_tokens"] for report in reports)
    assert max(earlier) < 200 <= last


def chosen(algo, successes, count):
    tasks = [Task(name, name) for name in successes]
    outcomes = {name: [Outcome(1, value, value) for value in own] for name, own in successes.items()}
    history = History(count, tasks, outcomes, Schedule(tasks, 0), 1, 1, random.Random(0))
    return Counter(task.id for task in algo.next_tasks(history))


def test_the_filter_passes_over_tasks_that_are_always_or_never_solved():
    past = {"always": [0, 1, 1], "never": [0, 0], "mixed": [0.5, 0.5], "both": [0, 1], "once": [1], "new": []}
    assert chosen(GRPO(), past, 12) == dict.fromkeys(past, 2)
    assert chosen(GRPO(skip_after=2, skip_retry=0), past, 12) == dict.fromkeys(
        ["mixed", "both", "once", "new"], 3
    )
    retried = chosen(GRPO(skip_after=2, skip_retry=0.1), past, 2100)
    assert 30 < retried["always"] < 70 and 30 < retried["never"] < 70
    assert chosen(GRPO(skip_after=1, skip_retry=0), {"always": [1]}, 2) == {"always": 2}


def test_a_learned_number_stays_with_its_optimiser_when_restored():
    class Tempered(GRPO):
        def setup(self, run):
            self.alpha = run.trainable(torch.nn.ParameterList([torch.zeros(())]), 0.1)[0]

    def step(hooks):
        hooks.algo.alpha.backward()
        hooks.update_parts(0)

    first, second = (Hooks(Tempered(), random_policy(), [], 4, 0) for _ in range(2))
    step(first)
    second.restore(unpacked(packed(first.state())))
    step(second)
    assert second.algo.alpha.item() == pytest.approx(-0.2)


def test_a_loss_gets_whole_groups_or_is_refused_and_its_means_skip_empty_passes(tmp_path):
    seen = []

    class Paired(GRPO):
        def rollout(self, tasks, sampler):
            return [sampler.play(tasks[:1], 3)[0], []]

        def loss(self, batch):
            seen.append(batch.groups)
            self.log("one", batch.mean(batch.mask))
            return super().loss(batch)

    (report,), (found,) = train(tmp_path, random_policy(), algo=Paired(), micro_batch=4)
    _, (at_once,) = train(tmp_path, random_policy(), algo=Paired(), micro_batch=8)
    assert seen == [[[0, 1, 2]]] * 2 and report.metrics["algo/one"] == pytest.approx(1)
    assert_same_gradient(at_once, found)
    with pytest.raises(InputError, match="whole groups"):
        rehearse(Paired(), random_policy(), world(), replace(SMALL, micro_batch=2), 0, None)


def test_the_rehearsal_has_every_reward_and_calls_no_batched_one():
    class Judged(GRPO):
        uses_reference = True

        def advantages(self, batch):
            seen.extend(episode.steps[-1].rewards["mine"] for episode in batch.episodes)
            return batch.reference_logprobs - batch.old_logprobs

    seen = []
    rehearse(Judged(), random_policy(), world(batched(lambda _: 1 / 0)), SMALL, 0, None)
    assert seen == [0] * 16


class Average:
    def __call__(self, value):
        self.last = value


def hook(name, body):
    return dataclass(type("Mine", (GRPO,), {name: body}))()


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (hook("advantages", lambda self, batch: [1.0]), r"Mine\.advantages must .* each of the 8 episodes"),
        (hook("advantages", lambda self, batch: None), r"Mine\.advantages must .* not NoneType"),
        (hook("advantages", lambda self, batch: [[0] * 999] * 8), r"Mine\.advantages .* got 999 numbers"),
        (hook("advantages", lambda self, batch: batch.mask[:, :2]), r"Mine\.advantages .* not \[8, 2\]"),
        (hook("advantages", lambda self, batch: batch.returns / 0), r"Mine\.advantages .* not finite"),
        (
            hook("advantages", lambda self, batch: batch.entropy),
            r"Mine\.advantages raised .* line \d+ of .*hooks",
        ),
        (hook("loss", lambda self, batch: (0 * batch.logprobs.sum()).sqrt()), "gradient that is not finite"),
        (hook("setup", lambda self, run: setattr(self, "mean", Average())), r"Mine\.mean can't be saved"),
        (hook("loss", lambda self, batch: batch.logprobs), r"Mine\.loss must return a tensor of one number"),
        (hook("loss", lambda self, batch: batch.mean(batch.logprobs).log()), r"Mine\.loss is nan"),
        (hook("loss", lambda self, batch: batch.mean(batch.advantages)), r"Mine\.loss .* no gradient"),
        (
            hook("next_tasks", lambda self, history: history.tasks),
            r"Mine\.next_tasks must return history\.count",
        ),
        (hook("next_tasks", lambda self, history: [Task("x", "?")] * 2), r"tasks of history\.tasks"),
        (hook("rollout", lambda self, tasks, sampler: sampler.play(tasks)[0]), r"Mine\.rollout must return"),
        (hook("rollout", lambda self, tasks, sampler: sampler.play(tasks, 5)), r"over train\.group_size=4"),
        (
            hook("setup", lambda self, run: setattr(self, "seen", random.Random())),
            r"Mine\.seen can't be saved",
        ),
        (hook("setup", lambda self, run: setattr(self, "head", torch.nn.Linear(1, 1))), "never be trained"),
    ],
)
def test_a_hook_that_goes_wrong_is_named_in_the_rehearsal(algo, message):
    with pytest.raises(InputError, match=message):
        rehearse(algo, random_policy(), world(), SMALL, 0, None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine: pass", "must be a subclass of"),
        ("class Mine(GRPO):\n bonus: float = 1", "Put @dataclass above Mine"),
        ("@dataclass\nclass Mine(GRPO):\n epsilon = 0.3", r"Mine\.epsilon would be ignored"),
        ("@dataclass\nclass Mine(GRPO):\n loss: str = 'token_mean'", "the field loss_"),
        ("@dataclass\nclass Mine(GRPO):\n shape: object = print", r"algo\.shape of Mine can't be saved"),
        ("class Mine(GRPO):\n def loss(self): ...", r"must be def loss\(self, batch\)"),
        ("class Mine(GRPO):\n def rollout(self, tasks): ...", r"def rollout\(self, tasks, sampler\)"),
        ("class Mine(GRPO):\n async def advantages(self, batch): ...", "it is async"),
        ("class Mine(GRPO):\n def advantage(self, batch): ...", "Did you mean advantages"),
        ("class Mine(GRPO):\n def compute_loss(self, batch): ...", "Did you mean loss"),
    ],
)
def test_a_class_of_the_wrong_shape_is_named_when_the_settings_are_read(tmp_path, source, message):
    header = "from dataclasses import dataclass\nfrom reflectgym.algorithms import GRPO\n"
    (tmp_path / "mine.py").write_text(header + source)
    with pytest.raises(InputError, match=message):
        load_config({"algo.name": f"{tmp_path}/mine.py:Mine", "profile": "cpu"})


def test_a_field_is_a_setting_that_is_checked_and_saved():
    given = {"algo.name": "ppo", "algo.lambda": "0.9", "algo.loss": "token_sum", "profile": "cpu"}
    config = load_config(given)
    assert (config.algo.lambda_, config.algo.loss_) == (0.9, "token_sum")
    assert config.portable()["algo"].items() >= {"lambda": 0.9, "loss": "token_sum"}.items()
    with pytest.raises(InputError, match=r"algo\.lambda=2 must be from 0 to 1"):
        load_config({**given, "algo.lambda": "2"})
