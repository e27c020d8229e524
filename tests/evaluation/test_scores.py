import random
from types import SimpleNamespace

import pytest
from scipy import stats

from reflectgym import ReflectGymError
from reflectgym.evaluation.scores import paired_gain, score_episodes
from reflectgym.evaluation.statistics import mean_interval
from reflectgym.storage.tracking import wandb_mode
from tests.helpers import answer, call, play


def test_an_interval_of_many_scores_is_about_scipys_bootstrap_whatever_the_order():
    generator = random.Random(0)
    values = [generator.random() ** 3 for _ in range(400)]
    expected = stats.bootstrap((values,), stats.tmean, method="percentile", rng=0).confidence_interval
    assert mean_interval(values) == pytest.approx(tuple(expected), abs=0.004)
    assert mean_interval(values[::-1]) == mean_interval(values)


def test_no_answer_counts_as_zero_and_a_failed_episode_is_left_out(hotpot):
    env = hotpot(max_steps=1)
    right, silent, failed = (play(env, [action]) for action in (answer("Łódź"), "Hm.", answer("Paris")))
    failed.error = "ServiceError: down"
    results = score_episodes([right, silent, failed], ["answer"])
    assert (results["n"], results["errors"], results["metrics"]["f1"]) == (2, 1, 0.5)
    assert results["stops"] == {"answered": 1, "step_limit": 1}
    assert paired_gain([silent, right, failed], [right, right, right], "f1")["mean"] == 0.5
    with pytest.raises(ReflectGymError, match="All 1 episodes failed"):
        score_episodes([failed], [])


def test_always_saying_useful_has_a_balanced_accuracy_of_one_half(hotpot):
    episodes = [
        play(hotpot(), [call("retrieve", title=title), answer("Łódź", "useful")])
        for title in ("Glass Harbour", "Inés Oyarzún", "Kettle Bay")
    ]
    assert score_episodes(episodes, [])["metrics"]["verdict_balanced_accuracy"] == 0.5


@pytest.mark.parametrize(
    ("login", "requested", "mode"),
    [
        (None, "auto", "offline"),
        ("key", "auto", "online"),
        ("netrc", "auto", "online"),
        ("key", "offline", "offline"),
    ],
)
def test_wandb_is_online_only_with_a_login(login, requested, mode, monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    # W&B itself is never started here.
    monkeypatch.setattr(
        "wandb.setup", lambda: SimpleNamespace(settings=SimpleNamespace(base_url="http://localhost"))
    )
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if login == "key":
        monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
    if login == "netrc":
        (tmp_path / "netrc").write_text("machine localhost login user password secret")
    assert wandb_mode(requested) == mode
