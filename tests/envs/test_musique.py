import pytest

from reflectgym import InputError
from reflectgym.envs import make_env
from tests.envs.suite import FIXTURE_ENVS, oracle_failures, play
from tests.envs.suite_data import musique_row, write_lines, write_musique


@pytest.mark.parametrize(
    ("answer", "em", "f1"), [("the river Kipwater", 1, 1), ("Kipwater Bay", 0, 2 / 3), ("Nile", 0, 0)]
)
def test_the_best_alias_counts(tmp_path, answer, em, f1):
    metrics = play(FIXTURE_ENVS["musique"](tmp_path, split="dev"), "2hop__Kip", answer=answer).metrics
    assert (metrics["em"], metrics["f1"]) == pytest.approx((em, f1))


def test_yes_and_no_have_no_rule_of_their_own(tmp_path):
    data = write_lines(tmp_path / "one.jsonl", [musique_row("Kip") | {"answer": "no"}])
    assert play(make_env("musique", data=data), "2hop__Kip", answer="no way").metrics["f1"] == pytest.approx(
        2 / 3
    )


def test_another_paragraph_under_the_gold_title_is_no_evidence(tmp_path):
    env = FIXTURE_ENVS["musique"](tmp_path, split="dev", hits=1, corpus="own")
    (result,) = play(env, "2hop__Kip", ("search", {"query": "breed of goose"})).results
    assert "[Kipford]" in result.text
    assert result.wasted


def test_the_download_reads_musique_ans_alone(tmp_path, monkeypatch):
    full = write_lines(tmp_path / "musique_full_v1.0_dev.jsonl", [musique_row("Zed") | {"answerable": False}])
    monkeypatch.setattr("reflectgym.envs.musique.hub_snapshot", lambda *_: write_musique(tmp_path))
    assert len(make_env("musique", split="dev").tasks) == 3
    with pytest.raises(InputError, match="unanswerable"):
        make_env("musique", data=full)


def test_the_oracle_finds_a_paragraph_whose_title_too_many_share(tmp_path):
    row = musique_row("Ada")
    gold = row["paragraphs"][row["question_decomposition"][-1]["paragraph_support_idx"]]
    crowd = [{**gold, "idx": 100 + n, "paragraph_text": f"{row['question']} Note {n}."} for n in range(30)]
    data = write_lines(tmp_path / "dev.jsonl", [{**row, "paragraphs": row["paragraphs"] + crowd}])
    assert oracle_failures(make_env("musique", data=data)) == []
