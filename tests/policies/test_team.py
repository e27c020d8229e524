from dataclasses import replace

import pytest
import torch

from reflectgym import InputError
from reflectgym.episode import Stop
from reflectgym.inference.adapters import switch_adapter
from reflectgym.inference.tokens import merged
from reflectgym.policies.agents.brief import built_in_brief
from reflectgym.policies.agents.history import as_text, lines_of
from reflectgym.policies.agents.team import UNTRAINED
from tests.models import plain_logprobs
from tests.scripted_models import ScriptedModel
from tests.teams import TEAM, random_team

SEARCH = ["Thought: The film\nfirst.\nAction: search", 'Arguments: {"query": "Glass Harbour"}']
GUESS = ["Thought: I guess.\nAction: answer", "Answer: Rome"]
MEND = ["Action: retrieve", "Inés Oyarzún", "Thought: Found.\nAction: Answer", "Łódź"]
WRONG, RIGHT = "Review: No page says so.\nVerdict: wrong", "Review: Fine.\nVerdict: right"


def play(env, *replies, team=TEAM, **options):
    model = ScriptedModel(*replies)
    (rollout,) = team.policy(model, **options).play(env, env.tasks[:1])
    assert not model.replies
    return rollout.episode, model


def test_wrong_resumes_planning_on_the_same_history_and_the_second_answer_is_final(hotpot):
    episode, model = play(hotpot(reflection="final", hits=1), *SEARCH, *GUESS, WRONG, *MEND)
    assert [ask.adapter for ask in model.asks] == [*["plan", "tool"] * 2, "reflect", *["plan", "tool"] * 2]
    assert [ask.step for ask in model.asks] == [0, 0, 1, 1, 2, 3, 3, 4, 4]
    assert "1987" in model.prompts[5] and "No page says so." in model.prompts[5]
    assert "Łódź" not in model.prompts[4]
    assert "Go on" not in as_text(lines_of(episode))  # it would mark this method in blind pairs
    assert (episode.answer, episode.stop) == ("Łódź", Stop.ANSWERED)


def test_right_ends_the_episode_and_no_review_is_asked_for_without_reflection(hotpot):
    assert play(hotpot(reflection="final"), *GUESS, RIGHT)[0].answer == "Rome"
    assert play(hotpot(reflection="off"), *GUESS)[0].answer == "Rome"


def test_a_roles_prompt_is_the_same_in_training_and_in_use(hotpot):
    replies = [*SEARCH, *GUESS, WRONG, *MEND]
    in_synthesis, _ = play(hotpot(reflection="final", max_steps=15), *replies)
    _, in_use = play(hotpot(reflection="final", max_steps=6), *replies)
    asks, lines = zip(*TEAM.sft_examples(in_synthesis), strict=True)
    assert list(asks) == [replace(ask, step=0) for ask in in_use.asks]
    assert [line.text for line in lines[-2:]] == ["Thought: Found.\nAction: answer", "Answer: Łódź"]
    assert [line.sound for line in lines] == [True, True, False, False, *[True] * 5]


@pytest.mark.parametrize(
    ("division", "adapters"),
    [("single", ["default"] * 5), ("tools", ["plan", "tool_search", "plan", "tool_answer", "reflect"])],
)
def test_other_divisions(hotpot, division, adapters):
    _, model = play(hotpot(reflection="final"), *SEARCH, *GUESS, RIGHT, team=replace(TEAM, division=division))
    assert [ask.adapter for ask in model.asks] == adapters


def test_only_the_chosen_tools_can_be_called_and_the_librarys_really_run(hotpot):
    team = replace(TEAM, tools=("search", "calculator"), library=("calculator",))
    replies = ["Action: retrieve", "Nothing.", "Action: calculator", "6*7", *GUESS]
    episode, _ = play(hotpot(reflection="off"), *replies, team=team)
    assert [(result.status, result.text[:2]) for result in episode.results][1:] == [("ok", "42")]
    assert episode.results[0].status == "unknown_tool"


def test_only_an_untrained_team_is_shown_examples(hotpot):
    env, options = hotpot(reflection="final"), {"examples": 2, "brief": built_in_brief("hotpotqa")}
    _, trained = play(env, *GUESS, RIGHT, **options)
    _, untrained = play(env, *GUESS, RIGHT, team=replace(TEAM, division=UNTRAINED), **options)
    assert [len(ask.turns) for ask in trained.asks] == [1, 1, 1]
    assert [len(ask.turns) for ask in untrained.asks] == [11, 11, 5]


@pytest.mark.parametrize(("architecture", "batch_size"), [("llama", 2), ("llama", 6), ("sliding", 3)])
def test_every_turn_is_sampled_by_its_own_adapter(hotpot, architecture, batch_size):
    env = hotpot(reflection="final", max_steps=3)
    model, player = random_team(architecture, batch_size=batch_size, temperature=1, draft_tokens=3)
    rollouts = player(model).play(env, list(env.tasks) * 2)
    segments = [segment for rollout in rollouts for segment in rollout.segments]
    assert {segment.adapter for segment in segments} == {"plan", "tool", "reflect"}
    assert len({len(rollout.segments) for rollout in rollouts}) > 1
    for segment in segments:
        switch_adapter(model.model, segment.adapter)
        with torch.no_grad():
            expected = plain_logprobs(model.model, merged([segment]))
        assert torch.tensor(segment.logprobs) == pytest.approx(expected, abs=1e-4)


def test_a_missing_adapter_is_never_replaced_by_the_base_model(hotpot):
    env, (model, _) = hotpot(reflection="final"), random_team()
    with pytest.raises(InputError, match="no default adapter"):
        replace(TEAM, division="single").policy(model).play(env, env.tasks)
