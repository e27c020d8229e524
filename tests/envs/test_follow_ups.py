"""Tasks in which the user writes several times."""

import json
import re
from dataclasses import replace

import pytest

from reflectgym import Call, InputError, Need, Status, Stop, Task
from reflectgym.envs import ToolEnv, make_env
from reflectgym.episode import FollowUp
from reflectgym.evaluation.episodes import episode_from_row, episode_row
from reflectgym.evaluation.rescoring import rescored
from reflectgym.policies import OraclePolicy, RandomPolicy
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.policy import AgentPolicy, plain_transcript
from reflectgym.policies.endpoint.judge import Judge
from reflectgym.policies.endpoint.model import Endpoint
from reflectgym.policies.settings import EndpointSettings, PolicySettings
from reflectgym.rewards.metrics import token_f1
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.envs import suite_data
from tests.envs.suite import conversations, oracle_failures
from tests.helpers import answer, call, parts, play, review
from tests.scripted_models import ScriptedModel, chat_server


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def negate(number: int) -> int:
    """Flip the sign of a number."""
    return -number


def spell(word: str) -> str:
    """Spell a word."""
    return "-".join(word)


TASK = Task(
    "t",
    "Double 4.",
    ("8",),
    (Need(Call("double", {"number": 4})), Need(Call("negate", {"number": 8}), turn=2)),
    follow_ups=(FollowUp("Now flip its sign."), FollowUp("Try again.", ("-8",), tools=("negate",))),
)
DOUBLE, NEGATE = call("double", number=4), call("negate", number=8)
RIGHT = [DOUBLE, answer("8"), answer("I can't."), NEGATE, answer("-8")]


class Sums(ToolEnv):
    def shared_tools(self):
        return [double, negate, spell]

    def load_tasks(self, split):
        return [TASK]


@pytest.fixture(scope="module")
def env():
    return Sums(reflection="off", max_steps=3)


def test_each_answer_brings_the_next_message_and_only_the_last_ends_the_episode(env):
    prompt, _ = env.reset()
    assert "negate" not in prompt and "flip" not in prompt and "3 steps on one message" in prompt
    steps = [env.step(action) for action in RIGHT]
    assert [terminated for _, _, terminated, _, _ in steps] == [False] * 4 + [True]
    assert steps[1][0] == "User: Now flip its sign.\nSteps left: 3"
    assert steps[2][0].startswith("New tools:\n- negate(number: integer)")
    assert steps[2][0].endswith("\nUser: Try again.\nSteps left: 3")
    assert [step.turn for step in env.episode.steps] == [0, 0, 1, 2, 2]
    assert (env.episode.answer, env.episode.metrics["success"], env.most_steps) == ("-8", 1, 9)
    assert env.episode.total_reward == pytest.approx(1.4)


def test_one_wrong_turn_fails_the_task_and_no_observation_shows_it(env):
    right, wrong = play(env, RIGHT), play(env, [DOUBLE, answer("9"), *RIGHT[2:]])
    assert [step.observation for step in wrong.steps] == [step.observation for step in right.steps]
    assert (wrong.metrics["success"], wrong.metrics["turns_passed"], parts(wrong)["answer"]) == (0, 0.5, 0)


def test_a_turn_that_runs_out_of_steps_ends_the_episode(env):
    episode = play(env, [*RIGHT[:2], *(call("spell", word=word) for word in "abc")])
    assert (episode.stop, episode.answer) == (Stop.STEP_LIMIT, None)
    assert (episode.metrics["success"], episode.metrics["turns_passed"]) == (0, 0.5)


@pytest.mark.parametrize("k", [10, 1])
def test_a_held_back_tool_is_neither_run_nor_found_before_its_turn(k):
    env = Sums(reflection="off", k=k, candidates="oracle")
    episode = play(env, [NEGATE, call("find_tools", query="flip sign"), *RIGHT])
    assert episode.results[0].status == Status.UNKNOWN_TOOL
    assert "Flip the sign" not in "".join([episode.prompt, *(s.observation for s in episode.steps[:4])])
    assert episode.met == {0, 1}


def test_each_message_retrieves_tools_of_its_own():
    task = Task("t", "Double 4.", ("8",), follow_ups=(FollowUp("Spell the word no.", ("n-o",)),))
    episode = play(Sums(k=1), [answer("8")], task)
    assert "- spell(" not in episode.prompt and "- spell(" in episode.steps[0].observation


def test_a_need_is_open_only_in_its_turn_and_asking_again_is_no_repeat(env):
    again = Need(TASK.needs[0].call, turn=1)
    task = replace(TASK, needs=(TASK.needs[0], again), follow_ups=(FollowUp("Once more.", ("8",)),))
    asked_twice = play(env, [DOUBLE, answer("8")] * 2, task)
    assert (asked_twice.met, asked_twice.metrics["repeated_call_rate"]) == ({0, 1}, 0)
    early = play(env, [DOUBLE, DOUBLE, answer("8"), answer("8")], task)
    assert (early.met, early.metrics["repeated_call_rate"]) == ({0}, 0.5)


def test_only_the_last_answer_is_reviewed():
    episode = play(Sums(reflection="final"), [*RIGHT[:-1], answer("8"), review("wrong"), answer("-8")])
    assert [step.due for step in episode.steps].count("review") == 1
    assert [step.grade["success"] for step in episode.answered] == [0, 1]
    assert episode.metrics["turns_passed"] == 1


def test_a_metric_other_than_success_is_the_mean_of_the_turns():
    class Words(Sums):
        metric, grade_names = "f1", ("success", "f1")

        def grade(self, answer):
            f1 = token_f1(answer, self.episode.asked.answers[0])
            return {"success": f1 == 1, "f1": f1}

    task = Task("t", "Who?", ("Ada",), follow_ups=(FollowUp("Where?", ("Rome",)),))
    episode = play(Words(), [answer("Ada"), answer("Oslo")], task)
    assert (episode.metrics["success"], episode.metrics["f1"], parts(episode)["answer"]) == (0, 0.5, 0.5)


def test_a_saved_episode_is_scored_again_as_it_was_played():
    env = Sums(reflection="both", faults={"rate": 0.3}, context="full")
    for rollout in [*RandomPolicy().play(env, [TASK] * 6), *OraclePolicy().play(env, [TASK])]:
        saved = episode_from_row(json.loads(json.dumps(episode_row(rollout.episode))))
        assert saved == rollout.episode == rescored(saved, env.rubric)


def test_a_follow_up_is_part_of_the_protocol(env):
    other = replace(TASK, follow_ups=(FollowUp("Now flip it."), TASK.follow_ups[1]))
    assert env.protocol([TASK])["data_fingerprint"] != env.protocol([other])["data_fingerprint"]


def test_a_served_model_is_sent_each_message_and_each_tool_in_its_turn(env):
    with chat_server(lambda request: RIGHT[len(requests) - 1]) as (url, requests):
        model = Endpoint(EndpointSettings(url, "scripted", native_calls=True), PolicySettings())
        (rollout,) = AgentPolicy("endpoint", plain_transcript, model).play(env, [TASK])
    assert rollout.episode.metrics["success"] == 1
    assert [len(request["tools"]) for request in requests] == [2, 2, 2, 3, 3]
    assert requests[2]["messages"][-1] == {
        "role": "user",
        "content": "User: Now flip its sign.\nSteps left: 3",
    }


def test_react_converses_and_a_method_for_one_question_is_refused(env):
    model = ScriptedModel(*RIGHT)
    (rollout,) = baseline(PolicySettings(name="react"), model).play(env, [TASK])
    assert rollout.episode.metrics["success"] == 1
    assert model.asks[2].turns[-1] == "User: Now flip its sign."
    for name in ("cot", "rewoo", "chameleon", "bolaa"):
        with pytest.raises(InputError, match="answers one question"):
            baseline(PolicySettings(name=name), model).play(env, [TASK])


def test_a_judge_is_shown_each_answer_beside_its_own_question(env):
    with chat_server(lambda _: "Score: 10") as (url, requests):
        assert Judge("Is it right?", url, "scripted")([play(env, RIGHT)]) == [1]
    shown = json.loads(re.search(r"\{.*\}", requests[0]["messages"][0]["content"], re.DOTALL)[0])
    assert shown["earlier_turns"][0] == {"question": "Double 4.", "accepted_answers": ["8"], "answer": "8"}
    assert (shown["question"], shown["accepted_answers"], shown["answer"]) == ("Try again.", ["-8"], "-8")


def test_follow_ups_that_cannot_be_played_are_refused(env):
    with pytest.raises(InputError, match="need in turn 2"):
        replace(TASK, follow_ups=())
    with pytest.raises(InputError, match="Give FollowUp objects"):
        replace(TASK, follow_ups=("And then?", "And now?"))
    with pytest.raises(InputError, match="Give texts"):
        FollowUp("And then?", "8")
    with pytest.raises(InputError, match="holds back the tool halve"):
        env.begin(Task("t", "Hi.", follow_ups=(FollowUp("Halve 4.", ("2",), ("halve",)),)))


def test_custom_conversations_are_solved_and_demonstrated_alone_and_in_a_mixture(tmp_path):
    env = conversations(tmp_path, faults={"rate": 0.3})
    assert [need.turn for need in env.tasks[0].needs] == [0, 2]
    assert oracle_failures(env) == []
    assert len(demonstrations(env, 9, seed=0, mistakes=0.5, noise=0)) == 4
    own = {"custom": {"data": env.settings.data, "tools": env.settings.tools}}
    mixed = make_env("mixture", weights={"custom": 1}, parts=own)
    assert (oracle_failures(mixed), mixed.has_follow_ups, mixed.most_steps) == ([], True, 18)


def test_a_table_holds_follow_ups_as_json_and_conversations_may_open_alike(tmp_path):
    later = [json.dumps([{"question": f"Of {name}.", "answer": "1.10"}]) for name in ("Ada", "Bram")]
    rows = [*(("I need a badge.", "", cell) for cell in later), ("Say 007.", "007", "[]")]
    data = suite_data.write_csv(tmp_path / "chats.csv", "question answer follow_ups", rows)
    env = conversations(tmp_path, data=data)
    assert [len(task.follow_ups) for task in env.tasks] == [1, 1, 0]
    assert [play(env, [answer("Whose?"), answer(x)]).metrics["success"] for x in ("1.10", "1.1")] == [1, 0]


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ("yes", "or rename the column"),
        ([{"question": "And?", "calls": []}], "last follow-up has no answer"),
        ([{"answer": "1", "calls": []}], "question is empty"),
        ([{"question": "And?", "answer": "1"}], "only some of its turns have calls"),
        ([{"question": "And?", "answers": "1"}], "a follow-up has answers"),
        ([{"question": "And?", "answer": "1", "calls": [], "tools": ["stamp"]}], "does not exist"),
        ([{"question": "And?", "answer": "1", "calls": [], "tools": ["badge"]}], "while that tool is held"),
        ([{"question": "And?", "answer": "1", "calls": [{"name": "stamp"}]}], "can't be made"),
    ],
)
def test_a_faulty_follow_up_is_named(later, message, tmp_path):
    row = suite_data.conversation_row("Ada") | {"follow_ups": later}
    with pytest.raises(InputError, match=message):
        conversations(tmp_path, data=suite_data.write_lines(tmp_path / "faulty.jsonl", [row]))
