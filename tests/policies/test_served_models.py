"""Whose failure a server's refusal is, what counts as its model's thought, and where keys go."""

import json

import pytest

from reflectgym import InputError
from reflectgym.episode import Stop
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.policy import AgentPolicy, plain_transcript
from reflectgym.policies.endpoint.model import Endpoint
from reflectgym.policies.rollout import RolloutStore
from reflectgym.policies.settings import BASELINES, EndpointSettings, PolicySettings
from tests.cli.commands import command
from tests.helpers import answer, call
from tests.scripted_models import chat_server

KEY = "made-up-0123456789"
OVERFLOWS = [
    (400, {"message": "Too much.", "code": "context_length_exceeded"}),
    (400, {"message": "This model's maximum context length is 900 tokens. However, you requested 977."}),
    (400, {"message": "The decoder prompt (length 977) is longer than the maximum model length of 900."}),
    (400, {"message": "Try a larger one.", "type": "exceed_context_size_error"}),
    (500, {"message": "the request exceeds the available context size"}),
    (400, {"message": "Input length (977 tokens) exceeds the maximum allowed length (900 tokens)."}),
    (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 900."),
    (400, {"message": "prompt is too long: 977 tokens > 900 maximum"}),
    (200, {"message": "This endpoint's maximum context length is 900 tokens.", "code": 400}),
    (400, {"message": "max_tokens=512 cannot be greater than max_model_len=256"}),
    (400, {"message": "Too many input tokens. Max input tokens: 900"}),
    (413, {}),
]


@pytest.fixture
def play(hotpot):
    """Gives (the first task's episode, the requests, the policy)."""

    def play(respond, name="endpoint", **settings):
        env, decoding = hotpot(reflection="off", max_steps=2), PolicySettings(name)
        with chat_server(respond) as (url, requests):
            model = Endpoint(EndpointSettings(url, "served", retries=0, **settings), decoding)
            policy = (
                baseline(decoding, model) if name in BASELINES else AgentPolicy(name, plain_transcript, model)
            )
            return policy.play(env, env.tasks[:1])[0].episode, requests, policy

    return play


def ending(reason, **message):
    return 200, {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": reason}]}


@pytest.mark.parametrize(("status", "error"), OVERFLOWS)
def test_an_overflow_is_a_scored_miss(play, status, error):
    episode, *_ = play(lambda r: (status, {"error": error}) if len(r["messages"]) > 1 else "On and on.")
    assert (episode.error, episode.stop, episode.metrics["success"]) == (None, Stop.TOKEN_BUDGET, 0)


@pytest.mark.parametrize("name", BASELINES)
def test_it_is_for_every_baseline(hotpot, name):
    """The first task overflows before the server has answered any, and the second fits."""
    env, decoding = hotpot(reflection="off", max_steps=2), PolicySettings(name)

    def respond(request):
        is_first = any(env.tasks[0].question in turn["content"] for turn in request["messages"])
        return (400, {"error": OVERFLOWS[0][1]}) if is_first else "Hm."

    with chat_server(respond) as (url, _):
        model = Endpoint(EndpointSettings(url, "served", retries=0, concurrency=1), decoding)
        first, _ = baseline(decoding, model).play(env, env.tasks[:2])
    assert (first.episode.error, first.episode.stop) == (None, Stop.TOKEN_BUDGET)


def test_a_context_that_holds_no_first_prompt_stops_the_run_and_stores_no_miss(hotpot):
    env, store = hotpot(), RolloutStore()
    refusal = 400, {"error": "max_tokens=512 cannot be greater than max_model_len=256"}
    with chat_server(lambda _: refusal) as (url, _):
        model = Endpoint(EndpointSettings(url, "served", retries=0), PolicySettings("endpoint"))
        with pytest.raises(InputError, match=r"first prompt fits.*max_model_len=256"):
            AgentPolicy("endpoint", plain_transcript, model).play(env, env.tasks, store=store)
    assert not store.done


def test_throttling_of_the_first_request_is_an_outage_and_no_fault_of_the_set_up(play):
    episode, *_ = play(lambda _: (400, {"message": "ThrottlingException: Too many tokens, please wait."}))
    assert episode.error.startswith("ServiceError") and not episode.metrics


@pytest.mark.parametrize("room", [1, 37, 255])
def test_the_policy_gets_all_the_room_that_is_left(play, room):
    def respond(request):
        if request["max_tokens"] > room:
            return 400, {"error": OVERFLOWS[1][1]}
        return answer("cod") if request["max_tokens"] == room else ending("length", content="<ans")

    episode, *_ = play(respond)
    assert (episode.answer, len(episode.steps)) == ("cod", 1)


@pytest.mark.parametrize(
    "reply",
    [
        ending("content_filter", content=None),
        (400, {"error": {"code": "content_filter"}}),
        (400, {"error": {"code": "tool_use_failed", "failed_generation": "<function=search{"}}),
        (500, {"error": "error parsing tool call: raw='{]'"}),
    ],
)
def test_a_reply_that_the_server_rejects_is_a_scored_miss(play, reply):
    episode, *_ = play(lambda _: reply)
    assert (episode.error, episode.metrics["success"]) == (None, 0)


@pytest.mark.parametrize(
    "reply",
    [
        (429, {"error": "Too many tokens in this minute."}),
        (503, {"error": "context deadline exceeded"}),
        (503, {"error": "Server overloaded: too many tokens in queue"}),
        (503, {"error": "No replica with this maximum context length is 1 of those up."}),
        (500, {"error": "The content filter service is unavailable"}),
        (500, {"error": "Failed to allocate the context window"}),
        (408, {"error": "The content filter took too long"}),
        (400, {"error": "ThrottlingException: Too many tokens, please wait before trying again."}),
        (400, {"error": "The content filter service is unavailable"}),
        (413, {"error": "Request too large on tokens per minute (TPM)."}),
        (200, {"error": {"message": "The content filter is down.", "code": 502}}),
        (400, {"error": "Nobody knows why."}),
        (200, {"choices": []}),
        ending("abort", content="Ha"),
    ],
)
def test_what_is_not_the_policys_failure_is_not_scored(play, reply):
    episode, *_ = play(lambda request: reply if len(request["messages"]) > 1 else "Hm.")
    assert episode.error.startswith("ServiceError") and not episode.metrics


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_fault_of_the_set_up_stops_the_run_and_shows_no_key(play, monkeypatch, status):
    monkeypatch.setenv("MINE", KEY)
    with pytest.raises(InputError) as caught:
        play(lambda _: (status, {"error": f"There is no such model for {KEY}."}), key_variable="MINE")
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    "message",
    [
        lambda thought, text: {"reasoning_content": thought, "content": text},
        lambda thought, text: {"reasoning": thought, "content": text},
        lambda thought, text: {
            "content": [{"type": "thinking", "thinking": [{"text": thought}]}, {"type": "text", "text": text}]
        },
    ],
)
def test_reasoning_that_comes_apart_is_the_thought(play, message):
    thought = "Maybe </think> <answer>eels</answer>."
    search = '<tool_call>{"name": "search", "arguments": {"query": "fish"}}</tool_call>'
    episode, requests, _ = play(lambda _: message(thought, search))
    action = episode.steps[0].action
    assert (action.calls[0].name, action.answer, action.problems) == ("search", None, ())
    assert "<answer>eels</answer>" in action.thought
    assert requests[1]["messages"][1]["content"] == search


def test_a_drafted_call_does_not_hide_the_native_one(play):
    function = {"name": "retrieve", "arguments": '{"title": "Tern Island"}'}
    content = f"{call('search', query='x')} No.</think>"
    reply = {"content": content, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    episode, requests, _ = play(lambda _: reply, native_calls=True)
    assert [one.name for one in episode.steps[0].action.calls] == ["retrieve"]
    assert requests[1]["messages"][1]["content"] == content


@pytest.mark.parametrize(("short_reply", "answered"), [("Easy.</think>2", None), ("2", "eels")])
def test_a_cut_reply_is_a_draft_where_the_servers_template_opens_a_thought(play, short_reply, answered):
    def respond(request):
        is_task = "Task:" in request["messages"][0]["content"]
        return ending("length", content=f"{answer('eels')} or") if is_task else short_reply

    episode, *_ = play(respond)
    assert (episode.error, episode.answer) == (None, answered)


def test_fields_that_the_server_refuses_are_left_out_and_recorded(play):
    def respond(request):
        if "max_tokens" in request:
            return 400, {"error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."}
        if "temperature" in request:
            return 400, {"error": "Unsupported value: 'temperature' can only be 1."}
        return answer("cod")

    episode, requests, policy = play(respond)
    assert (episode.answer, requests[-1]["max_completion_tokens"]) == ("cod", 256)
    assert "seed" in requests[-1]
    assert policy.describe()["endpoint"]["refused"] == ["max_tokens", "temperature"]
    assert policy.describe()["decoding"]["temperature"] is None


def test_further_settings_are_sent_with_their_types_and_recorded(tmp_path, hotpot_data):
    given = ["reasoning_effort=high", "top_k=20", "top_p=0.9", "chat_template_kwargs.enable_thinking=false"]
    sent = {
        "reasoning_effort": "high",
        "top_k": 20,
        "top_p": 0.9,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with chat_server(lambda _: answer("cod")) as (url, requests):
        common = ["env=hotpotqa", f"env.data={hotpot_data}", "profile=cpu", "policy=endpoint", "model=served"]
        extra = (f"endpoint.extra.{one}" for one in given)
        results = command("evaluate", tmp_path / "out", *common, f"endpoint.url={url}", *extra)
    assert {name: requests[0][name] for name in sent} == sent == results["protocol"]["endpoint"]["extra"]


def test_a_further_setting_cannot_replace_one_that_the_protocol_states():
    with pytest.raises(InputError, match=r"policy\.temperature"):
        EndpointSettings(extra={"temperature": "1"})


def test_nothing_that_is_meant_for_openai_goes_to_another_server(play, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nAuthorization: Bearer {KEY}")
    episode, requests, _ = play(lambda _: answer("cod"))
    assert episode.answer == "cod" and KEY not in json.dumps(requests)


def test_a_named_key_goes_to_the_named_server_and_follows_no_redirect(play, monkeypatch):
    monkeypatch.setenv("MINE", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    with chat_server(lambda _: answer("cod")) as (other, redirected):
        episode, requests, _ = play(lambda _: (307, {}, f"{other}/chat/completions"), key_variable="MINE")
    assert (episode.answer, requests[0]["authorization"]) == ("cod", f"Bearer {KEY}")
    assert KEY not in json.dumps(redirected)


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", KEY),
        ("https://eu.api.openai.com/v1", KEY),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.example/v1", ""),
        ("https://example.com/api.openai.com", ""),
    ],
)
def test_which_address_is_openais(monkeypatch, url, key):
    """No request is made."""
    from reflectgym.policies.endpoint.server import Credentials

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert Credentials(EndpointSettings(url)).key == key
