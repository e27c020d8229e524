import re
from collections import Counter

import pytest

from reflectgym import Status
from reflectgym.envs import make_env
from reflectgym.envs.toolworld import TYPES, WORDS
from reflectgym.envs.toolworld_synonyms import SYNONYMS
from reflectgym.policies import OraclePolicy, RandomPolicy
from reflectgym.retrievers.text import terms
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.helpers import answer, call, play


def world(**settings):
    return make_env("toolworld", **{"train_tasks": 300, **settings})


def names(env):
    return {name for task in env.tasks for need in task.needs for name in need.call.arguments.values()} | {
        task.answers[0] for task in env.tasks
    }


@pytest.mark.parametrize("tools", [5, 6, 7, 8, 9, 60, 50_000])
def test_the_pool_has_the_size_asked_for_and_allows_every_chain(tools):
    env = world(tools=tools, hops=[1, 2, 3, 4, 5], train_tasks=10)
    assert len(env.shared) == tools
    assert [len(task.needs) for task in env.tasks] == [1, 2, 3, 4, 5] * 2


@pytest.mark.parametrize("split", ["train", "validation", "test", "unseen_tools"])
def test_each_call_depends_on_the_one_before_and_no_prompt_holds_its_answer(split):
    env = world(split=split, hops=[1, 2, 3, 4, 5])
    for rollout in OraclePolicy().play(env, env.tasks[:40]):
        episode = rollout.episode
        found = [result.text.removesuffix(".").split()[-1] for result in episode.results]
        passed = [next(iter(result.call.arguments.values())) for result in episode.results]
        assert (passed[1:], found[-1]) == (found[:-1], episode.task.answers[0])
        assert not any(name in episode.prompt for name in found)


def test_answers_cannot_be_guessed():
    env = world(split="test")
    assert Counter(task.answers for task in env.tasks).most_common(1)[0][1] / len(env.tasks) < 0.05
    assert sum(rollout.episode.metrics["success"] for rollout in RandomPolicy().play(env, env.tasks)) < 10


def test_held_out_tasks_have_new_entities_and_one_split_has_new_tools():
    train, validation, test, unseen = (
        world(split=s) for s in ("train", "validation", "test", "unseen_tools")
    )
    assert not names(train) & (names(validation) | names(test) | names(unseen))
    assert not names(validation) & names(test)
    assert train.shared.keys() == test.shared.keys()
    assert not train.shared.keys() & unseen.shared.keys()
    assert len({task.question for task in test.tasks}) == len(test.tasks)


def test_a_seed_makes_the_world():
    assert world(seed=1).tasks == world(seed=1).tasks != world(seed=2).tasks


def test_the_first_hundred_test_tasks_are_half_of_one_hop_and_half_of_two():
    env = world(split="test")
    assert Counter(len(task.needs) for task in env.subset(env.tasks, 100)) == {1: 50, 2: 50}


def test_there_are_near_duplicate_tools():
    tools = world().shared
    assert any(other.endswith(f"_{name}") for name in tools for other in tools)


def test_tools_are_typed():
    env = world()
    city = env.world.entities["city"][0]
    refusal = play(env, [call("mentor", person=city)]).results[0].text
    assert refusal == f"No person is named {city}. It is a city."


def test_a_misspelt_name_is_offered_the_nearest_one_whatever_the_task():
    env = world()
    person = env.world.entities["person"][0]
    refusals = {
        play(env, [call("mentor", person=f"{person}x")], task).results[0].text for task in env.tasks[:5]
    }
    assert refusals == {f"No person is named {person}x. Did you mean {person}?"}


class TestRetrievalInTheLoop:
    @pytest.fixture
    def missed(self):
        """An environment, and a task for which retrieval misses a gold tool."""
        env = world(tools=500, k=2, hops=[3], train_tasks=30)
        return env, next(task for task in env.tasks if env.begin(task).toolbox.misses_a_gold_tool())

    def test_only_candidates_can_be_called_until_they_are_found(self, missed):
        env, task = missed
        shown = re.findall(r"^- (\w+)", env.begin(task).episode.prompt, re.MULTILINE)
        assert (len(shown), shown[-1]) == (3, "find_tools")
        wanted = next(need.call for need in task.needs if not any(map(need.allows, shown)))
        attempt, search = call(wanted.name, **wanted.arguments), call("find_tools", query=wanted.name)
        refused, found, made = play(env, [attempt, search, attempt], task).results
        assert refused.status == Status.UNKNOWN_TOOL
        assert found.neutral
        assert wanted.name in found.text
        assert made.met

    def test_a_miss_is_counted_apart_from_a_policy_error(self, missed):
        env, task = missed
        metrics = play(env, [answer("x")], task).metrics
        assert (metrics["retrieval_miss"], metrics["policy_error"]) == (1, 0)

    def test_gold_tools_come_only_when_asked_for_and_that_is_recorded(self, missed):
        _, task = missed
        env = world(tools=500, k=2, hops=[3], train_tasks=30, candidates="oracle")
        metrics = play(env, [answer("x")], task).metrics
        assert (metrics["retrieval_miss"], metrics["policy_error"]) == (0, 1)
        assert env.protocol(env.tasks)["candidates"] == "oracle"

    def test_the_oracle_finds_what_it_lacks(self, missed):
        env, _ = missed
        assert {round(r.episode.total_reward, 9) for r in OraclePolicy().play(env, env.tasks)} == {1.5}


class TestParaphrase:
    def test_each_word_has_a_synonym_of_its_own_that_matches_no_tool(self):
        assert SYNONYMS.keys() == set(WORDS) - set(TYPES)
        stems = [stem for synonym in SYNONYMS.values() for stem in terms(synonym)]
        assert len(set(stems)) == len(SYNONYMS)
        assert set(stems).isdisjoint(terms(" ".join([*WORDS, "name backup"])))

    @pytest.mark.parametrize("split", ["test", "unseen_tools"])
    def test_the_same_chains_are_asked_for_without_any_tools_name(self, split):
        plain, other = (world(split=split, tools=500, paraphrase=flag) for flag in (False, True))
        assert [(t.needs, t.answers) for t in other.tasks] == [(t.needs, t.answers) for t in plain.tasks]
        nouns = {relation.phrase.split()[-1] for relation in other.world.relations}
        for task in other.tasks:
            assert nouns.isdisjoint(" ".join([task.question, *task.extra["subquestions"]]).split())
        assert len({task.question for task in other.tasks}) == len(other.tasks)
        assert other.protocol(other.tasks)["paraphrase"] and "paraphrase" not in plain.protocol(plain.tasks)

    def test_the_oracle_still_earns_everything(self):
        env = world(tools=500, paraphrase=True, train_tasks=30)
        episodes = [rollout.episode for rollout in OraclePolicy().play(env, env.tasks)]
        assert {round(episode.total_reward, 9) for episode in episodes} == {1.5}

    def test_a_demonstration_names_no_tool_before_it_is_shown(self):
        env = world(tools=500, paraphrase=True, train_tasks=60)
        episodes = [shown.episode for shown in demonstrations(env, 60, seed=0, mistakes=0, noise=0)]
        searches = [r.call for one in episodes for r in one.results if r.call.name == "find_tools"]
        assert searches
        for episode in episodes:
            read = episode.prompt
            for step in episode.steps:
                written = set(re.findall("[a-z]+", step.action.text)) & SYNONYMS.keys()
                assert written <= set(re.findall("[a-z]+", read))
                read += step.observation
        assert all(set(search.arguments["query"].split()) & set(SYNONYMS.values()) for search in searches)
