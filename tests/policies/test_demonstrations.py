from collections import Counter
from itertools import pairwise

import pytest

from reflectgym import Status, parse_action
from reflectgym.envs import make_env
from reflectgym.envs.data.queries import question_parts, unread_names
from reflectgym.rewards.reflection import true_verdicts
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.models import random_policy


def assert_imitable(shown, may_run_out=False):
    """Each finds all that it needs, unless it has used all six of its steps."""
    for one in shown:
        seen = one.episode.task.question
        for step in one.episode.steps:
            assert all(value in seen for call in step.action.calls for value in call.arguments.values())
            seen += step.observation
        assert one.episode.metrics["success"] == 1
        assert one.episode.metrics["needs_met"] == 1 or (may_run_out and len(one.episode.steps) == 6)


@pytest.mark.parametrize(
    "settings", [{}, {"faults": {"rate": 0.3}}, {"tools": 300, "k": 3}, {"reflection": "both"}]
)
def test_every_argument_comes_from_the_question_or_an_earlier_result(settings):
    shown = demonstrations(make_env("toolworld", train_tasks=60, **settings), 40, 0, mistakes=0.3, noise=0)
    assert len(shown) == 40
    assert_imitable(shown)


def test_that_holds_on_real_hotpotqa(real_data):
    env = make_env("hotpotqa", data=real_data / "hotpotqa")
    shown = demonstrations(env, 150, 0, mistakes=0, noise=0)
    assert len(shown) == 150
    assert_imitable(shown, may_run_out=True)


def test_on_real_hotpotqa_they_miss_in_each_way_that_a_policy_does(real_data):
    shown = demonstrations(make_env("hotpotqa", data=real_data / "hotpotqa"), 150, 0, 0.05, 0, misses=0.4)
    assert_imitable(shown, may_run_out=True)
    pairs = [pair for one in shown for pair in pairwise(one.episode.steps)]
    assert all(step.action.reflection.verdict in true_verdicts(last.results) for last, step in pairs)
    mended = [(last, step) for last, step in pairs if any(result.met for result in step.results)]
    for start in ("It only gives near titles.", "It only gives what I have read."):
        assert sum(step.action.reflection.text.startswith(start) for _, step in mended) >= 3
    offered = [(last.observation, *step.action.calls[0].arguments.values()) for last, step in mended]
    assert any(title in seen.partition("Near titles:")[2] for seen, title in offered)
    second = Counter(one.episode.steps[2].action.reflection.verdict for one in shown if one.episode.steps[2:])
    assert 0.3 < second["useless"] / second.total() < 0.7


@pytest.mark.parametrize(
    ("question", "parts"),
    [
        ("Who built the mill that Ada Venn painted?", ("Who built the mill", "that Ada Venn painted?")),
        ("Glass Harbour, a small port, faces what sea?", ("Glass Harbour, a small port,", "faces what sea?")),
        ("Name one two three four five six seven", ("Name one two three four", "five six seven")),
        ("Who is Ada Venn?", ()),
    ],
)
def test_a_question_is_cut_at_its_first_clause(question, parts):
    assert question_parts(question) == parts


def test_names_to_try_come_from_the_question_first_and_leave_out_pages_that_were_read():
    page = "Ada Venn lived at Glass Harbour. She painted."
    assert unread_names("When did Ada Venn paint Orford?", page, ["Ada Venn"]) == ["Orford", "Glass Harbour"]
    assert unread_names("Who met Ada Venn?", page, ["Glass Harbour (port)"]) == ["Ada Venn"]


def test_a_reflection_says_what_the_result_gave_and_what_is_missing():
    (one,) = demonstrations(make_env("toolworld", hops=[2], train_tasks=1), 1, 0, mistakes=0, noise=0)
    second, task = one.episode.task.needs[1].call, one.episode.task
    assert [step.action.reflection.text for step in one.episode.steps[1:]] == [
        f"It gives {next(iter(second.arguments.values()))}. I still need the {second.name}.",
        f"It gives {task.answers[0]}. Nothing is missing.",
    ]


def test_some_recover_from_a_mistake_in_whose_place_the_right_action_is_trained():
    shown = demonstrations(make_env("toolworld", train_tasks=40), 40, 0, mistakes=0.5, noise=0)
    slipped = [one for one in shown if one.mistakes]
    assert 10 < len(slipped) < 30
    statuses, chat = set(), random_policy().chat
    for one in slipped:
        (index,) = one.mistakes
        slip, repair = one.episode.steps[index : index + 2]
        statuses.add(slip.results[0].status)
        assert slip.results[0].wasted
        assert repair.results[0].met
        assert repair.action.reflection.verdict in ("error", "useless")
        sequences = one.example(chat)
        trained = [chat.tokenizer.decode([s.ids[position] for position in s.trained]) for s in sequences]
        right = [one.mistakes[index].text if s is slip else s.action.text for s in one.episode.steps]
        assert "".join(trained) == "".join(f"{text}<|end|>" for text in right)
        assert parse_action(right[index]).calls == repair.action.calls
        assert slip.action.text in chat.tokenizer.decode(sequences[-1].ids)
    assert statuses >= {Status.OK, Status.UNKNOWN_TOOL, Status.BAD_ARGUMENTS}


def test_a_search_for_tools_can_be_the_call_that_slips():
    env = make_env("toolworld", tools=40, k=1, train_tasks=40)
    shown = demonstrations(env, 40, seed=0, mistakes=1, noise=0)
    assert any(result.call.name == "find_tools" for one in shown for result in one.episode.results)
