import json

import pytest

from reflectgym.envs.data.env import question_key
from reflectgym.episode import Task
from reflectgym.policies.agents.brief import Brief, Example
from reflectgym.storage.saves import ResumeFolder
from reflectgym.trainers.autoact.grounding import Grounding
from reflectgym.trainers.autoact.questions import Pair, read_pairs
from reflectgym.trainers.autoact.self_instruct import SelfInstruct
from reflectgym.trainers.autoact.settings import AutoActSettings
from tests.helpers import PAGES
from tests.retrievers.tiny import save_tiny_encoder
from tests.scripted_models import ScriptedModel

BRIEF = Brief("Places", "Ask about places.", (Example("Which strait holds Tern Island?", "Grey Sound"),))


def test_malformed_repeated_and_held_out_questions_are_dropped_and_the_pool_grows(hotpot, tmp_path):
    model = ScriptedModel(
        "**Question:** First one?\n**Answer:** 007\nMore talk.",
        "Question: No answer?",
        "Question: first   ONE?\nAnswer: x",
        "Question: Which strait holds Tern Island?\nAnswer: x",
        "Question: Held out?\nAnswer: x",
        "Question: Second one?\nAnswer: 1.10",
    )
    settings, held_out = AutoActSettings(questions=2, per_round=1), {question_key(Task("", "Held out?"))}
    made = SelfInstruct(model, hotpot(), BRIEF, settings, None, ["single"], [], held_out, 0).write(
        tmp_path, ResumeFolder(tmp_path / "resume")
    )
    assert made == {"generated": 6, "kept": 2, "malformed": 1, "repeated": 3}
    assert [(p.question, p.answer) for p in read_pairs(tmp_path)] == [
        ("First one?", "007"),
        ("Second one?", "1.10"),
    ]
    assert "First one?" in model.prompts[1]


@pytest.fixture
def grounding(hotpot, tmp_path):
    env, settings = (
        hotpot(hits=1),
        AutoActSettings(encoder=str(save_tiny_encoder(tmp_path / "encoder")), similarity=0.9999),
    )
    return Grounding(env, [BRIEF.posed(env, BRIEF.examples[0])], settings)


def test_passages_are_what_the_tool_returns(grounding, tmp_path):
    model, settings = (
        ScriptedModel(*["Question: Who?\nAnswer: Nobody"] * 4),
        AutoActSettings(questions=4, tries=1),
    )
    with pytest.raises(Exception, match="unsupported 4"):
        SelfInstruct(model, grounding.env, BRIEF, settings, grounding, ["single"], [], (), 0).write(
            tmp_path, ResumeFolder(tmp_path / "resume")
        )
    shown = {ask.turns[-1].partition("Passages:\n")[2] for ask in model.asks}
    assert len(shown) > 1 and shown <= {f"[{title}] {''.join(text)}" for title, text in PAGES.items()}
    assert json.loads((tmp_path / "rejected.jsonl").read_text().splitlines()[0])["reason"] == "unsupported"


def test_an_answer_is_checked_against_its_passage(grounding):
    grounding.remember(["Another matter"])

    def fault(question, answer):
        return grounding.fault(
            Task("", question, (answer,)), Pair(question, answer, "The lighthouse was lit in 1871.")
        )

    assert fault("When was it lit?", "187") == fault("When was it lit?", "1872") == "unsupported"
    assert (
        fault("Was it lit in 1871?", "1871") == fault("What year is in the passage?", "1871") == "ill_posed"
    )
    assert [fault("When was it lit?", "1871"), fault("WHEN was it lit ?", "1871")] == [None, "near_duplicate"]
