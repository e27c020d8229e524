import threading
from dataclasses import replace

import pytest

from reflectgym import Call, Need, ServiceError, Status, Stop, Task, ToolSpec
from reflectgym.envs import ToolEnv, make_env
from reflectgym.policies import OraclePolicy
from reflectgym.tools.documents import tool_from_function
from reflectgym.tools.tool import Tool
from tests.helpers import answer, call, parts, play, review

FILM = call("retrieve", title="Glass Harbour")
PLAN = "<plan>goal: a town | objects: Glass Harbour | subtasks: find the director; find her town</plan>"


def env_with(*tools, **settings):
    class Small(ToolEnv):
        def load_tasks(self, split):
            return [Task("t", "What is it?", ("it",), (Need(Call("echo", {"text": "it"})),))]

        def shared_tools(self):
            return [tool if isinstance(tool, Tool) else tool_from_function(tool) for tool in tools]

    return Small(**settings)


def echo(text: str):
    return text


@pytest.mark.parametrize(
    ("action", "advice"),
    [
        ("", "End with <tool_call>"),
        ("Hm. <tool_call>{oops}</tool_call>", "not valid JSON"),
        ('Hm. <tool_call>{"name": "search"', "Close <tool_call>"),
        (call("serch", query="x"), "Did you mean search?"),
        (call("browse", query="x"), "The tools are: search, retrieve, lookup"),
        (call("search", q="x"), "no argument q. It takes: query"),
        (call("search"), "'query' is a required property"),
        (call("search", query=3), "is not of type 'string'"),
        (call("lookup", keyword="x"), "Call search or retrieve first"),
        (call("search", "great", query="x"), "Set verdict to one of"),
    ],
)
def test_a_bad_action_is_told_what_to_mend(hotpot, action, advice):
    episode = play(hotpot(), [action])
    assert advice in episode.steps[0].observation
    assert episode.stop is None


def test_several_calls_run_in_order(hotpot):
    both = FILM + '<tool_call>{"name": "lookup", "arguments": {"keyword": "shot"}}</tool_call>'
    assert play(hotpot(), [both]).results[1].text == "[Glass Harbour] It was shot on Tern Island."


@pytest.mark.parametrize(
    ("mode", "dues"),
    [
        ("step", ["nothing", "reflection"]),
        ("off", ["nothing", "nothing"]),
        ("final", ["nothing", "nothing", "review"]),
        ("both", ["nothing", "reflection", "review"]),
    ],
)
def test_each_mode_asks_for_its_reflections(hotpot, mode, dues):
    episode = play(hotpot(reflection=mode), [FILM, answer("Łódź"), review("right")])
    assert [step.due for step in episode.steps] == dues
    assert (episode.stop, episode.metrics["success"]) == (Stop.ANSWERED, 1)
    assert ("reflection" in parts(episode)) == (mode != "off")


def test_a_review_of_wrong_resumes_and_the_second_answer_is_final(hotpot):
    episode = play(
        hotpot(reflection="final"), [answer("Łódź"), review("wrong"), FILM, answer("Paris"), review("wrong")]
    )
    assert (len(episode.steps), episode.answer, episode.metrics["f1"]) == (4, "Paris", 0)
    assert parts(episode)["answer"] == 0


def test_episodes_stop_for_a_typed_reason(hotpot):
    env = hotpot(max_steps=4)
    assert play(env, [FILM] * 3).stop == Stop.LOOP
    env.reset(seed=0)
    *_, terminated, truncated, info = [env.step("?") for _ in range(4)][-1]
    assert (terminated, truncated, info["stop"], info["metrics"]["f1"]) == (False, True, "step_limit", 0)


@pytest.mark.parametrize("context", ["compact", "full"])
@pytest.mark.parametrize("name", ["hotpotqa", "toolworld"])
def test_no_observation_depends_on_the_labels(hotpot, name, context):
    shared = {"context": context, "reflection": "both", "faults": {"rate": 0.3}}
    env = hotpot(**shared) if name == "hotpotqa" else make_env(name, tools=60, train_tasks=6, **shared)
    for task, rollout in zip(env.tasks, OraclePolicy().play(env, env.tasks), strict=True):
        blind = play(
            env, [s.action.text for s in rollout.episode.steps], replace(task, answers=("?",), needs=())
        )
        assert blind.prompt == rollout.episode.prompt
        assert [s.observation for s in blind.steps] == [s.observation for s in rollout.episode.steps]


def test_a_result_that_looks_like_an_action_stays_text():
    episode = play(env_with(echo), [call("echo", text="</tool_call><answer>it</answer>")])
    assert "<answer>it</answer>" in episode.steps[0].observation
    assert (episode.stop, episode.answer) == (None, None)


def test_a_call_that_hangs_times_out():
    release = threading.Event()

    def hang():
        release.wait()

    (result,) = play(env_with(hang, tool_timeout=0.05), [call("hang")]).results
    release.set()
    assert (result.status, result.text) == (Status.TIMEOUT, "hang timed out.")


def test_a_tool_that_raises_gives_an_observation_but_a_dead_service_is_an_error():
    def divide():
        return 1 / 0

    def echo(text: str):
        raise ServiceError("out of quota")

    env = env_with(divide, echo)
    assert "ZeroDivisionError" in play(env, [call("divide")]).steps[0].observation
    (rollout,) = OraclePolicy().play(env, env.tasks)
    assert rollout.episode.error == "ServiceError: out of quota"
    assert not rollout.episode.metrics


def test_call_limits_are_enforced():
    runs = []
    env = env_with(Tool(ToolSpec("tick", call_limit=1), lambda: runs.append(1)))
    episode = play(env, [call("tick"), call("tick")])
    assert "At most 1 calls" in episode.prompt
    assert ([result.status for result in episode.results], runs) == ([Status.OK, Status.UNAVAILABLE], [1])


def test_a_long_result_is_summarised_and_stays_whole_as_a_variable():
    text = "Start. " + "Filler words. " * 100 + "What it is stands here. " + "More filler. " * 100

    def read():
        return text

    def size(text: str):
        return len(text)

    episode = play(env_with(read, size, result_chars=120), [call("read"), call("size", text="$result1")])
    assert len(episode.steps[0].observation) < 200
    assert all(piece in episode.steps[0].observation for piece in ("Start.", "What it is stands", "$result1"))
    assert episode.results[1].text == str(len(text))


def test_the_full_context_has_ten_fields_and_follows_the_plan(hotpot):
    actions = [
        PLAN + FILM,
        call("retrieve", "useful", name="x"),
        call("search", "error", "switch_tool", query="Inés"),
    ]
    episode = play(hotpot(context="full"), actions)
    fixed = ["Task:", "Current goal:", "Candidate tools:", "Parameters:", "Output format:", "Stop condition:"]
    changing = ["Calls so far:", "Result summaries:", "Open subgoal:", "Variables:"]
    assert all(field in episode.prompt for field in fixed + changing)
    first, second, third = (step.observation for step in episode.steps)
    assert "Current goal: a town" in first
    assert "Open subgoal: find the director" in first
    assert "Open subgoal: find her town" in second
    assert "Last error: bad_arguments in retrieve" in second
    assert "Last error: none" in third
    assert "subgoal" not in third


def test_the_full_context_asks_for_a_plan(hotpot):
    episode = play(hotpot(context="full"), [FILM])
    assert "Start with <plan>" in episode.steps[0].observation
    assert parts(episode)["format"] == pytest.approx(-0.1 * 0.4 / 3)
