"""On-policy correction: the labels of states, their tokens and weights, and the stage in a run."""

import json
from dataclasses import replace

import pytest
import torch

from reflectgym import Call, parse_action
from reflectgym.envs import make_env
from reflectgym.envs.data.passages import page_need
from reflectgym.envs.loop.labels import Label, label_of
from reflectgym.experiment.layers import load_config
from reflectgym.inference.scoring import score_tokens
from reflectgym.inference.tokens import TokenSequence
from reflectgym.policies import RandomPolicy
from reflectgym.rewards.reflection import true_verdicts
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.settings import CorrectionSettings
from reflectgym.trainers.sft.correction import play_labelled
from reflectgym.trainers.sft.demonstrations import demonstrations
from reflectgym.trainers.sft.examples import balancing_weights, example
from reflectgym.trainers.sft.trainer import train_sft
from tests.cli.commands import command, refusal, train
from tests.envs.suite import FIXTURE_ENVS
from tests.helpers import answer, call
from tests.models import random_policy

FIRST = call("retrieve", title="Moss Quartet")
MISSES = [call("retrieve", "useful", title=title) for title in ("Atlantis", "Moss Quartet", "Mu", "Ys", "Oz")]


def label_after(env, actions):
    session = env.begin(next(task for task in env.tasks if task.id == "q2"))
    for action in actions:
        session.step(action)
    return label_of(session)


@pytest.fixture
def env(hotpot):
    return hotpot().with_split("dev")


@pytest.mark.parametrize(
    ("misses", "verdict", "gave"),
    [
        ([], "useful", "It gives Moss Quartet."),
        (MISSES[:1], "useless", "near titles"),
        (MISSES[1:2], "useless", "this call before"),
    ],
)
def test_a_state_off_the_demonstrated_path_is_led_to_the_missing_page(env, misses, verdict, gave):
    action = parse_action(label_after(env, [FIRST, *misses]).text)
    assert action.calls == (Call("retrieve", {"title": "Kettle Bay"}),)
    assert (action.reflection.verdict, action.reflection.next) == (verdict, "continue")
    assert gave in action.reflection.text and action.reflection.text.endswith("I still need Kettle Bay.")


def test_after_two_names_have_missed_it_teaches_a_search_for_the_start_of_the_question(env):
    action = parse_action(label_after(env, [FIRST, *MISSES[:2]]).text)
    assert action.calls == (Call("search", {"query": "What is the home town of"}),)
    assert (action.reflection.verdict, action.reflection.next) == ("useless", "continue")


def test_it_teaches_stopping_once_all_is_found_even_after_a_needless_call(env):
    label = label_after(env, [FIRST, call("retrieve", "useful", title="Kettle Bay"), MISSES[0]])
    action = parse_action(label.text)
    assert (action.reflection.verdict, action.reflection.next, action.answer) == (
        "useless",
        "finish",
        "smoked eels",
    )
    assert label.known is None


@pytest.mark.parametrize(("misses", "max_steps"), [(5, 9), (1, 3)])
def test_it_teaches_giving_up_in_time_but_not_an_answer_that_was_never_read(env, misses, max_steps):
    label = label_after(env.with_settings(max_steps=max_steps), [FIRST, *MISSES[:misses]])
    assert parse_action(label.text).reflection.next == "finish"
    chat = random_policy().chat
    (sequence,) = example(chat, [[1, 2]], [label])
    trained = chat.tokenizer.decode([sequence.ids[position] for position in sequence.trained])
    assert trained.endswith("<answer") and "eels" not in trained


def test_a_call_that_only_the_labels_know_is_not_taught():
    env = make_env("toolworld", hops=[2], train_tasks=1)
    session = env.begin(env.tasks[0])
    session.step(call("nothing"))
    session.demonstration_call = lambda *_: None
    label = label_of(session)
    assert (
        label.text[: label.known]
        == '<reflect verdict="error" next="switch_tool">There is no such tool. I still need'
    )


@pytest.mark.parametrize("reflection", ["step", "both", "off"])
@pytest.mark.parametrize("name", FIXTURE_ENVS)
def test_every_state_of_every_environment_gets_a_true_and_well_formed_label(name, reflection, tmp_path):
    env = FIXTURE_ENVS[name](tmp_path, reflection=reflection, faults={"rate": 0.2})
    labelled = []

    class Labelled(RandomPolicy):
        def act(self, session, generator):
            action = parse_action(label_of(session).text)
            assert not action.problems and (session.due == "nothing") == (action.reflection is None)
            if session.due == "reflection":
                assert action.reflection.verdict in true_verdicts(session.episode.steps[-1].results)
            labelled.append(action)
            return action.text if generator.random() < 0.5 else super().act(session, generator)

    rollouts = Labelled().play(env, [task for task in env.tasks if env.can_demonstrate(task)][:4] * 3)
    assert [one.episode.error for one in rollouts if one.episode.error] == []
    assert len(labelled) == sum(len(one.episode.steps) for one in rollouts) > 0


def test_each_label_is_trained_in_the_very_context_that_the_policy_read():
    env, policy = make_env("toolworld", train_tasks=3, max_steps=3), random_policy(temperature=1)
    rollouts, labels = play_labelled(policy, env, env.tasks, seed=0)
    for rollout, own in zip(rollouts, labels, strict=True):
        contexts = [segment.context for segment in rollout.segments]
        sequences = example(policy.chat, contexts, own)
        assert [one.ids[: one.trained[0]] for one in sequences] == contexts
        assert [policy.chat.text(one.ids[one.trained[0] :]) for one in sequences] == [
            x.text[: x.known] for x in own
        ]
        assert parse_action(own[0].text).calls == (rollout.episode.task.needs[0].call,)


def test_verdicts_count_alike_within_a_position_and_no_other_token_is_weighted():
    useful, useless = (Label(answer("x", verdict)) for verdict in ("useful", "useless"))
    start = Label(call("look"))
    episodes = [[start, useful, useless]] * 3 + [[start, useless, useless]]
    weights = balancing_weights(episodes)
    assert weights == pytest.approx({(1, "useful"): 2 / 3, (1, "useless"): 2, (2, "useless"): 1})
    chat = random_policy().chat
    _, second, _ = example(chat, [[1], [2], [3]], episodes[-1], weights)
    weighted = [(second.ids[at], w) for at, w in zip(second.trained, second.weights, strict=True) if w != 1]
    # In bytes, "u" tells useless from error, and "l" tells it from useful.
    assert [(chat.tokenizer.decode([token]), weight) for token, weight in weighted] == [("u", 2), ("l", 2)]


def test_the_loss_weighs_each_token_as_told(tmp_path):
    model = random_policy().model
    sequences = [TokenSequence([5, 6, 7], [1, 2], [3.0, 0.5]), TokenSequence([5, 8], [1])]
    with torch.no_grad():
        expected = -(score_tokens(model, sequences) * torch.tensor([3, 0.5, 1])).sum() / 3
    tracker = Tracker(RunFolder.create(tmp_path, {}), mode="disabled")
    train_sft(model, [sequences], CorrectionSettings(), 0, tracker, "correction")
    assert tracker.logged("correction")[1]["loss"] == pytest.approx(float(expected), rel=1e-3)


def test_it_is_a_named_stage_whose_gain_is_its_own(tmp_path, capsys):
    results = train(tmp_path / "run", "correction.episodes=8")
    assert list(results["stages"]) == ["warm_start", "correction", "rl"]
    assert "correction" in capsys.readouterr().out
    training = results["protocol"]["training"]
    assert training["correction_episodes"] == 8 and "gold labels" in training["correction"]
    trained = (tmp_path / "run/trained_tasks.jsonl").read_text().splitlines()
    assert len(trained) == 16 + 8 + 4
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["phase"] == "correction"] == [1, 2]
    weights = {
        (tmp_path / f"run/checkpoints/{stage}/adapter_model.safetensors").read_bytes()
        for stage in ("warm_start", "correction")
    }
    assert len(weights) == 2
    again = command("evaluate", tmp_path / "again", f"run={tmp_path / 'run'}", "eval.checkpoint=correction")
    assert again["metrics"] == results["stages"]["correction"]["metrics"]


@pytest.mark.parametrize("given", [{"correction.episodes": "0"}, {"warmup.episodes": "0"}])
def test_a_run_that_asks_for_no_such_supervision_gets_none(given):
    default = {"env.name": "hotpotqa", "profile": "cpu"}
    assert load_config(default).correction.episodes > 0
    assert load_config(default | given).correction.episodes == 0


def test_the_supervised_baseline_has_the_correction_too_so_that_its_gain_is_never_rls():
    sft, grpo = (
        load_config({"env.name": "hotpotqa", "profile": "cpu", "algo.name": a}) for a in ("sft", "grpo")
    )
    assert sft.correction == grpo.correction and sft.train.steps == 0


def test_a_page_that_the_corpus_lacks_is_not_called_found_nor_its_answer_taught(env):
    task = next(task for task in env.tasks if task.id == "q2")
    session = env.begin(replace(task, needs=(task.needs[0], page_need("Atlantis", "Atlantis"))))
    session.step(FIRST)
    label = label_of(session)
    assert "I can't find the rest." in label.text and label.text[: label.known].endswith("<answer")
    assert label_of(env.begin(replace(task, needs=(page_need("Atlantis", "Atlantis"),)))).known == 0


def test_an_empty_result_that_the_labels_cannot_judge_is_called_useless():
    env = make_env("toolworld", tools=40, k=3, train_tasks=1)
    session = env.begin(env.tasks[0])
    session.step(call("find_tools", query=env.tasks[0].question))
    reflection = parse_action(label_of(session).text).reflection
    assert session.episode.results[0].neutral
    assert reflection.verdict == "useless" and reflection.text.startswith("It gives nothing.")


def test_a_blind_guess_is_not_reviewed_as_right(hotpot):
    shown = demonstrations(
        hotpot(reflection="both", max_steps=4, hits=1), 5, 0, mistakes=0, noise=0, misses=1
    )
    guessed = [one for one in shown if one.mistakes.get(len(one.episode.steps) - 2, Label("")).known]
    assert all(one.mistakes[len(one.episode.steps) - 1].known == 0 for one in guessed)
    assert guessed


def test_a_short_warm_start_shortens_the_correction_unless_that_is_given_too():
    short = {"env.name": "hotpotqa", "profile": "cpu", "warmup.episodes": "8"}
    assert load_config(short).correction.episodes == 8
    assert load_config(short | {"correction.episodes": "50"}).correction.episodes == 50


def test_tasks_with_no_gold_calls_are_refused(tmp_path, capsys):
    (data := tmp_path / "tasks.csv").write_text(
        "question,answer\n" + "".join(f"Is it {n}?,yes\n" for n in range(20))
    )
    words = ["env=custom", f"env.data={data}", "env.tools=[calculator]", "model=tiny", "warmup.episodes=0"]
    message = refusal(capsys, "train", *words, "correction.episodes=4", f"out={tmp_path / 'run'}")
    assert "correction.episodes=0" in message
