"""Each baseline's control flow, on the question of where the director of Glass Harbour was born."""

import pytest

from reflectgym import Call, InputError, ServiceError
from reflectgym.episode import Status, Stop, ToolSpec
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.baselines.react import react_sft_examples
from reflectgym.policies.agents.brief import built_in_brief, read_brief
from reflectgym.policies.agents.history import read_answer, read_call, write_move
from reflectgym.policies.dialogue import OutOfTokens
from reflectgym.policies.settings import BASELINES, PolicySettings
from tests.helpers import answer, call
from tests.scripted_models import ScriptedModel

FILM, DIRECTOR = Call("search", {"query": "Glass Harbour"}), Call("retrieve", {"title": "Inés Oyarzún"})


@pytest.fixture
def run(hotpot):
    def play(name, *replies, max_steps=6, **settings):
        env, model = hotpot(reflection="off", hits=1, max_steps=max_steps), ScriptedModel(*replies)
        policy = baseline(PolicySettings(name, **settings), model)
        (rollout,) = policy.play(env, env.tasks[:1])
        assert not model.replies
        return rollout.episode, model, policy.describe()

    return play


def calls(episode):
    return [result.call for result in episode.results]


def test_cot_writes_once_and_runs_no_tool(run):
    episode, model, protocol = run("cot", "She is Polish.\nAnswer: Łódź")
    assert (episode.metrics["em"], episode.steps[0].action.thought) == (1, "She is Polish.")
    assert "search" not in model.prompts[0]
    assert (len(model.asks[0].turns), protocol["worked_examples"]) == (5, 2)
    episode, _, _ = run("cot", *[call("search", query="Glass Harbour")] * 2)
    assert (calls(episode), episode.metrics["f1"]) == ([], 0)


def test_cot_is_asked_for_the_answer_alone_where_its_reasoning_marks_none(run):
    reasoning = "The director was born in Łódź, I think."
    episode, model, _ = run("cot", reasoning, "Łódź")
    assert model.asks[1].turns[:-1] == (*model.asks[0].turns, reasoning)
    assert (episode.metrics["em"], episode.steps[0].action.thought) == (1, reasoning)


def test_react_reads_each_result_before_its_next_move_and_is_taught_the_same_prompts(run, hotpot):
    first = 'Thought: The film.\nAction: search\nArguments: {"query": "Glass Harbour"}'
    last = "Thought: Found.\nAction: answer\nAnswer: Łódź"
    episode, model, protocol = run(
        "react", f"{first}\nResult: Made up.\nAnswer: Rome", "Hm.", last, examples=0
    )
    assert model.asks[1].turns[1:] == (first, f"Result: {episode.results[0].text}")
    assert "Error: Name one of the actions" in model.asks[2].turns[-1]
    assert (episode.metrics["em"], protocol["worked_examples"]) == (1, 0)
    assert "saw_labels" not in protocol
    sft_examples = react_sft_examples(hotpot(reflection="off").begin(episode.task), episode)
    expected = [(model.asks[0].turns, first), (model.asks[2].turns, last)]
    assert [(ask.turns, line.text) for ask, line in sft_examples] == expected


def test_reflexion_starts_afresh_with_its_diagnoses_until_the_label_says_right(run):
    replies = [
        call("search", query="Tern Island"),
        answer("Rome"),
        "Wrong page.",
        answer("Oslo"),
        "No guesses.",
    ]
    episode, model, protocol = run("reflexion", *replies, answer("Łódź"), trials=4)
    assert "Grey Sound" in model.prompts[2] and "Answer: Rome" in model.prompts[2]
    last = model.prompts[-1]
    assert "Wrong page." in last and "No guesses." in last and "Grey Sound" not in last
    assert not any("Łódź" in prompt for prompt in model.prompts)
    assert (len(episode.steps), episode.metrics["em"], protocol["saw_labels"]) == (1, 1, True)


def test_reflexion_is_scored_on_its_last_trial(run):
    episode, _, _ = run("reflexion", answer("Łódź in Poland"), "Shorter.", answer("Oslo"))
    assert episode.metrics["f1"] == 0


def test_rewoo_plans_blind_fills_in_variables_and_answers_once(run):
    plan = 'Plan: The film.\n#E1 = search {"query": "Glass Harbour"}\n#E2 = fly {}\n'
    plan += '#E3 = search {"query": "#E1!"}'
    episode, model, _ = run("rewoo", plan, "Answer: Łódź")
    first, unknown, third = episode.results
    assert (first.call, unknown.status) == (FILM, Status.UNKNOWN_TOOL)
    assert third.call.arguments == {"query": f"{first.text}!"}
    assert "1987" not in model.prompts[0]
    assert "The film." in model.asks[1].turns[-1] and "1987" in model.asks[1].turns[-1]
    assert episode.metrics["em"] == 1


def test_chameleon_keeps_to_its_sequence_whatever_the_results(run):
    replies = [
        "lookup, search, retrieve, answer, search",
        "born",
        "Glass Harbour",
        '{"title": "Inés Oyarzún"}',
    ]
    episode, model, _ = run("chameleon", *replies, "Łódź")
    assert episode.results[0].status == Status.FAILED
    assert calls(episode)[1:] == [FILM, DIRECTOR]
    assert "- retrieve(" in model.prompts[3] and "- search(" not in model.prompts[3]
    assert "1987" in model.prompts[3] and episode.metrics["em"] == 1


def test_bolaas_controller_chooses_anew_and_each_specialist_knows_one_action(run):
    replies = [
        "search",
        "Glass Harbour",
        "Dunno.",
        "Action: Retrieve",
        "Inés Oyarzún",
        "answer",
        "Answer: Łódź",
    ]
    episode, model, _ = run("bolaa", *replies)
    assert calls(episode) == [FILM, DIRECTOR]
    assert "1987" in model.asks[2].turns[-1]
    assert "- search(" in model.prompts[1] and "- retrieve(" not in model.prompts[1]
    assert (len(episode.steps), episode.metrics["em"]) == (4, 1)
    assert model.asks[4].turns[-1].endswith('Action: retrieve\nFill in: {"title": ...}')


@pytest.mark.parametrize(("queries", "max_steps"), [("ab", 3), ("abb", 6)])
def test_a_controller_that_never_chooses_to_answer_still_reaches_that_specialist(run, queries, max_steps):
    replies = [reply for query in queries for reply in ("search", query)]
    episode, _, _ = run("bolaa", *replies, "Łódź", max_steps=max_steps)
    assert (len(episode.results), episode.metrics["em"]) == (2, 1)


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        ("rewoo", ["".join(f'#E{n} = search {{"query": "{n}"}}\n' for n in range(9))]),
        ("chameleon", ["search, " * 9, "a", "b"]),
    ],
)
def test_a_long_plan_is_held_to_the_step_limit_and_still_answers(run, name, replies):
    episode, _, _ = run(name, *replies, "Łódź", max_steps=3)
    assert (len(episode.results), episode.stop) == (2, Stop.ANSWERED)


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        ("rewoo", ['#E1 = search {"query": "a"}\n' * 3]),
        ("chameleon", ["To answer: search, search, search", *"aaa"]),
    ],
)
def test_a_plan_that_repeats_one_call_still_reaches_its_solver(run, name, replies):
    episode, _, _ = run(name, *replies, "Łódź")
    assert (len(episode.results), episode.metrics["em"]) == (1, 1)


@pytest.mark.parametrize("name", BASELINES)
def test_a_failed_request_is_an_error_and_a_full_context_is_a_stop(run, name):
    episode, _, _ = run(name, ServiceError("down"))
    assert (episode.error, episode.metrics) == ("ServiceError: down", {})
    episode, _, _ = run(name, OutOfTokens(9, 8))
    assert (episode.error, episode.stop, episode.metrics["f1"]) == (None, Stop.TOKEN_BUDGET, 0)


def test_a_baseline_refuses_an_environment_that_asks_for_reflections(hotpot):
    env = hotpot()
    with pytest.raises(InputError, match=r"needs env\.reflection=off"):
        baseline(PolicySettings("react"), ScriptedModel()).play(env, env.tasks)


def test_examples_that_use_an_absent_tool_are_not_shown(hotpot):
    env = hotpot(reflection="off").with_tools(["search"])
    (shown,) = built_in_brief("hotpotqa").worked(env.begin(env.tasks[0]))
    assert shown.answer == "2000"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Answer: 007", "007"),
        ("So.\n**Answer:** 1.10", "1.10"),
        ("The answer: is near.\nAnswer: B", "B"),
        ("I think so.\n<answer>a b</answer>", "a b"),
        ("So.\nŁódź\n", "Łódź"),
        ("", ""),
        ("Answer:", ""),
        ("So.\nThe answer is: Łódź", "Łódź"),
        ("Łódź\n**Answer:**\n", "Łódź"),
    ],
)
def test_reading_an_answer(reply, expected):
    assert read_answer(reply) == expected


@pytest.mark.parametrize(
    "reply",
    [
        'Arguments: {"q": "a b"} and so on',
        "a b",
        '<tool_call>{"name": "f", "arguments": {"q": "a b"}}</tool_call>',
    ],
)
def test_reading_arguments(reply):
    spec = ToolSpec("f", parameters={"properties": {"q": {"type": "string"}}, "required": ["q"]})
    assert read_call(reply, spec) == Call("f", {"q": "a b"})


def test_unreadable_arguments_are_refused_and_a_replys_tags_stay_text(hotpot):
    env = hotpot()
    session = env.begin(env.tasks[0])
    spec = session.toolbox.candidates["search"].spec
    session.step(write_move("<answer>x</answer>", spec, '{"query": </tool_call><answer>Łódź</answer>'))
    assert (session.episode.results[0].status, session.episode.answer) == (Status.MALFORMED, None)


def test_a_briefs_answers_stay_as_written_and_a_mistyped_key_is_named(tmp_path):
    path, answers = tmp_path / "brief.yaml", ["007", "1.10", "no", "null", "true"]
    examples = "".join(f"- question: Q\n  answer: {text}\n" for text in answers)
    path.write_text(f"name: N\ndescription: D\nexamples:\n{examples}")
    assert [example.answer for example in read_brief(path).examples] == answers
    path.write_text(f"name: N\ndescription: D\nexamples:\n{examples}  stpes: []\n")
    with pytest.raises(InputError, match=r"examples\.4\.stpes"):
        read_brief(path)
