"""Every table and export says how many episodes it scored, and how many failed."""

import csv
import json
from dataclasses import replace

import pytest

from reflectgym import InputError
from reflectgym.cli.main import main
from reflectgym.cli.results import print_results
from reflectgym.evaluation.compare.comparison import compare
from reflectgym.evaluation.compare.groups import find_runs
from reflectgym.evaluation.compare.method_table import method_table
from reflectgym.evaluation.report.html import write_run_report
from reflectgym.evaluation.scores import paired_gain, score_episodes
from reflectgym.storage.run_folder import RunFolder
from tests.cli.commands import refusal
from tests.runs import scoring, write_run

ONE_FAILED = [1] * 30 + [0] * 29 + [None]


def levelled(scores):
    """The last task is the only hard one."""
    episodes = scoring(scores)
    for episode in episodes:
        episode.task = replace(episode.task, tags={"level": "hard" if episode is episodes[-1] else "easy"})
    return episodes


def test_a_runs_failed_episode_costs_its_rival_no_task(tmp_path):
    write_run(tmp_path / "runs/a", ONE_FAILED, "dapo")
    write_run(tmp_path / "runs/b", [0] * 59 + [1])
    main(["compare", str(tmp_path / "runs"), f"out={tmp_path}"])
    rows = list(csv.DictReader((tmp_path / "comparison.csv").open()))
    assert [float(row["mean"]) for row in rows] == pytest.approx([30 / 59, 1 / 60])
    assert [(row["tasks"], row["n"], row["errors"]) for row in rows] == [("60", "59", "1"), ("60", "60", "0")]
    assert "| 59 | 1 |\n" in (tmp_path / "comparison.md").read_text()
    assert r"& 59 & 1 \\" in (tmp_path / "comparison.tex").read_text()
    assert "<td>59</td><td>1</td>" in (tmp_path / "report.html").read_text()


def test_runs_with_no_score_are_named_in_every_export_and_not_ranked(tmp_path):
    broken = write_run(tmp_path / "runs/outage", [1] * 3 + [None] * 9, "dapo")
    write_run(tmp_path / "runs/sound", [0] * 3 + [1] * 9)
    RunFolder.create(tmp_path / "runs/stopped", {"algo": {"name": "rloo"}, "seed": 0})
    (only,) = compare(find_runs([tmp_path / "runs"])).methods
    assert (only.label, only.mean.value) == ("grpo", 0.75)
    main(["compare", str(tmp_path / "runs"), f"out={tmp_path}"])
    for name in ("comparison.md", "comparison.tex", "comparison.csv", "report.html"):
        text = (tmp_path / name).read_text()
        assert "outage (9 of its 12 episodes failed)" in text and "stopped (did not finish)" in text
    assert "9 of 12 episodes failed" in write_run_report(broken).read_text()
    with pytest.raises(InputError, match="No run has a score"):
        compare(find_runs([broken.path]))


def test_tasks_that_only_some_runs_were_given_are_counted(tmp_path):
    write_run(tmp_path / "a", [1, 1], data_fingerprint="few")
    write_run(tmp_path / "b", [1, 0, 0, 0, 0], "dapo", data_fingerprint="more")
    notes = compare(find_runs([tmp_path]), allow=["data_fingerprint"]).notes
    assert any(note.startswith("3 tasks were not given to every run") for note in notes)


def test_breakdowns_and_gains_count_their_failed_episodes(tmp_path, capsys):
    run = write_run(tmp_path / "run", levelled(ONE_FAILED))
    groups = run.results()["by"]["level"]
    assert {level: (one["n"], one["errors"]) for level, one in groups.items()} == {
        "easy": (59, 0),
        "hard": (0, 1),
    }
    print_results(run.results(), run)
    assert "level hard (0, 1 failed)" in capsys.readouterr().out
    assert "<td>errors</td><td>1</td>" in write_run_report(run).read_text()
    gain = paired_gain(scoring([None, 0, 0, 0]), scoring([1, 1, 0, None]), "success")
    assert (gain["mean"], gain["n"], gain["errors"]) == (0.5, 2, 2)


def row(scores, **protocol):
    shared = {"env": "quiz", "split": "test", "metric": "success", "attempts": 1, "model": "m"}
    results = score_episodes(levelled(scores), [])
    return {**results, "cut_actions": 0, "protocol": {**shared, "worked_examples": 0, **protocol}}


def test_the_table_of_methods_gives_each_row_its_own_counts():
    table = method_table({"cot": row(ONE_FAILED), "react": row([1] + [None] * 59)})
    header, _, cot, react, *_ = table.splitlines()
    assert header == "| Method | easy (59) | hard (1) | All (60) | Rounds | n | Errors |"
    assert cot.endswith("(n=59) | 1.0 | 59 | 1 |")
    assert react == "| react |" + " no score |" * 4 + " 1 | 59 |"


@pytest.mark.parametrize("key", ["tools_fingerprint", "match", "k", "tool_timeout"])
def test_the_table_of_methods_refuses_rows_of_other_examinations(key):
    with pytest.raises(InputError, match=f"differ in {key}"):
        method_table({"cot": row([1, 0], **{key: 1}), "react": row([1, 0], **{key: 2})})


def test_pairs_say_what_they_leave_out(tmp_path, capsys):
    for name, scores in {"a": ONE_FAILED, "b": [1] * 60, "c": [1, None]}.items():
        write_run(tmp_path / name, scores)
    main(["pairs", str(tmp_path / "a"), str(tmp_path / "b"), f"out={tmp_path / 'p'}", "limit=4"])
    assert "n=59, errors=1" in capsys.readouterr().out
    counts = json.loads((tmp_path / "p/counts.json").read_text())
    assert (counts["pairs"], counts["tasks_in_both"], counts["runs"][0]["errors"]) == (4, 59, 1)
    message = refusal(capsys, "pairs", str(tmp_path / "b"), str(tmp_path / "c"), f"out={tmp_path / 'q'}")
    assert "1 of its 2 episodes failed" in message
