"""Real chat templates: thoughts that they open, the tokens that end a turn, and the date."""

from datetime import datetime
from importlib.resources import files

import pytest

from reflectgym import InputError, parse_action
from reflectgym.inference.chat import ChatFormat
from reflectgym.policies import OraclePolicy, Rollout
from reflectgym.policies.agents.baselines import baseline
from reflectgym.policies.agents.team import Team
from reflectgym.policies.dialogue import Ask, whole_replies
from reflectgym.policies.local import LocalPolicy
from reflectgym.policies.settings import BASELINES, PolicySettings
from tests.helpers import answer, call
from tests.models import byte_tokenizer, random_policy
from tests.scripted_models import ScriptedModel

CHATML = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
THINKERS = {
    "qwen3_thinking_2507": CHATML,
    "olmo3_think": CHATML,
    "deepseek_r1_distill": ["<s>", "<\uff5cend\u2581of\u2581sentence\uff5c>"],
}


def chat_format(name, controls):
    template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    return ChatFormat(byte_tokenizer(template, controls, controls[-1], ["<think>", "</think>"]))


def read(chat, text):
    return parse_action(chat.text(chat.tokenizer.encode(text, add_special_tokens=False)))


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_that_is_cut_off_runs_nothing(name):
    chat = chat_format(name, THINKERS[name])
    for draft in (call("search", query="eels"), answer("eels")):
        cut = read(chat, f"I could write {draft} but")
        assert (cut.calls, cut.answer) == ((), None)
        assert read(chat, f"I could write {draft}</think>{answer('cod')}").answer == "cod"


@pytest.mark.parametrize("name", THINKERS)
def test_demonstrations_close_the_thought(hotpot, name):
    env, chat = hotpot(), chat_format(name, THINKERS[name])
    episode = OraclePolicy().play(env, env.tasks)[0].episode
    rollout = Rollout(episode, chat.segments(episode))
    whole = chat.tokenizer.decode(rollout.sequence().ids)
    assert whole.count("<think>") == whole.count("</think>") == len(episode.steps)
    for segment, step in zip(rollout.segments, episode.steps, strict=True):
        again, shown = parse_action(chat.text(segment.sampled)), step.action
        assert (again.calls, again.answer, again.reflection) == (shown.calls, shown.answer, shown.reflection)
        assert chat.reply(chat.text(segment.sampled)) == segment.sampled


@pytest.mark.parametrize("name", THINKERS)
def test_worked_examples_stand_as_the_template_writes_them(name):
    chat, turns = chat_format(name, THINKERS[name]), ["Two?", "Answer: 2", "Three?", "Answer: 3", "Four?"]
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    rendered = chat.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert chat.tokenizer.decode(chat.conversation(turns)) == rendered


def test_a_thought_in_a_models_own_marks_is_a_thought():
    chat = chat_format("mistral_large_4", ["<s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]", "</s>"])
    assert read(chat, f"[THINK]{call('search', query='eels')}[/THINK]{answer('cod')}").answer == "cod"


REPLIES = {
    "cot": ["Answer: cod"],
    "react": ["Thought: So.\nAction: answer\nAnswer: cod"],
    "reflexion": ["Thought: So.\nAction: answer\nAnswer: cod"],
    "rewoo": ["No calls.", "cod"],
    "chameleon": ["answer", "cod"],
    "bolaa": ["answer", "cod"],
    "team": ["Thought: So.\nAction: answer", "cod"],
}
DRAFT = (
    'search first?\nAction: search\nArguments: {"query": "x"}\n#E1 = search {"query": "x"}\nAnswer: eels\n'
)


@pytest.mark.parametrize("opening", ["", "<think>"])
@pytest.mark.parametrize("name", [*BASELINES, "team"])
def test_no_method_acts_on_a_drafted_line(hotpot, name, opening):
    env = hotpot(reflection="off")
    model = ScriptedModel(*(f"{opening}{DRAFT}</think>\n\n{reply}" for reply in REPLIES[name]))
    team = Team({"plan": "Plan.", "tool": "Fill in."}, ("search",), (), "single")
    policy = team.policy(model) if name == "team" else baseline(PolicySettings(name, trials=1), model)
    episode = policy.play(env, env.tasks[:1])[0].episode
    assert (episode.error, episode.answer, list(episode.results)) == (None, "cod", [])


def test_a_meta_agents_thought_is_no_part_of_its_reply():
    model = ScriptedModel("lookup, or not</think>search", "<think>lookup, or")
    assert [reply for reply, _ in whole_replies(model, [Ask(("Which?",))] * 2, 0)] == ["search", ""]


@pytest.mark.parametrize("name", ["gptoss", "muse_glimmer"])
def test_a_model_that_writes_in_channels_is_refused_at_start_up(name):
    with pytest.raises(InputError, match="policy=endpoint"):
        chat_format(name, ["<|start|>", "<|end|>", "<|eot|>", "<|channel|>", "<|message|>", "<|return|>"])


@pytest.mark.parametrize("draft_tokens", [0, 4])
def test_every_stop_token_of_the_generation_config_ends_a_turn(hotpot, draft_tokens):
    base, env = random_policy(draft_tokens=draft_tokens), hotpot(max_steps=2)
    other = base.chat.tokenizer.convert_tokens_to_ids("<|user|>")
    base.model.generation_config.eos_token_id = [base.chat.end_of_turn, other]
    base.model.get_output_embeddings().bias.data[other] = 50
    (rollout,) = LocalPolicy(base.model, base.chat, base.settings).play(env, env.tasks[:1])
    assert [(segment.sampled, segment.cut) for segment in rollout.segments] == [([other], False)] * 2
    assert [step.action.text for step in rollout.episode.steps] == ["", ""]


@pytest.mark.parametrize("year", [2031, 2044])
def test_the_prompt_is_the_same_on_any_day(monkeypatch, year):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(year, 3, 9)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)
    chat = chat_format("llama3_2", ["<|begin_of_text|>", "<|eot_id|>"])
    assert "Today Date: 26 Jul 2024" in chat.tokenizer.decode(chat.opening("When?"))
