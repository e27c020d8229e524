"""Comparisons, reports, tables and pairs replace only what they wrote themselves."""

import os
from pathlib import Path

import pytest

from reflectgym.cli.main import main
from tests.cli.commands import refusal
from tests.runs import rl_lines, write_run


@pytest.fixture
def out(tmp_path):
    write_run(tmp_path / "runs/a", [1, 0], log=rl_lines([0.1, 0.2]))
    write_run(tmp_path / "runs/b", [1, 1], "sft")
    (tmp_path / "paper").mkdir()
    return tmp_path / "paper"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("scores.png", ["compare", "runs", "out=paper"]),
        ("report.html", ["compare", "runs", "out=paper"]),
        ("index.html", ["report", "runs", "out=paper/index.html"]),
        ("index.html", ["report", "runs/a", "out=paper/index.html"]),
        ("methods.md", ["table", "methods", "env=hotpotqa", "env.data=absent.json", "rows=cot", "out=paper"]),
        ("counts.json", ["pairs", "runs/a", "runs/b", "out=paper"]),
    ],
)
def test_a_users_file_is_named_and_nothing_is_written(out, capsys, name, arguments):
    (out / name).write_text("<!doctype html> my own")
    assert name in refusal(capsys, *arguments)
    assert contents(out) == {name: b"<!doctype html> my own"}


def test_our_own_files_are_replaced_until_the_user_edits_one(out, capsys):
    main(["compare", "runs", "out=paper"])
    (out / "curves.pdf").write_text("my own")
    main(["compare", "runs/b", "out=paper"])
    assert "grpo" not in (out / "comparison.csv").read_text() and not (out / "curves.png").exists()
    assert (out / "curves.pdf").read_text() == "my own"
    with (out / "comparison.tex").open("a") as file:
        file.write(r"\label{results}")
    before = contents(out)
    assert "comparison.tex has been changed" in refusal(capsys, "compare", "runs/b", "out=paper")
    assert contents(out) == before


def test_a_comparison_with_no_record_is_known_by_its_content(out, capsys):
    main(["compare", "runs", "out=paper"])
    for hidden in out.glob(".*"):
        hidden.unlink()
    plot = Path(out / "scores.png")
    written = plot.stat().st_mtime_ns
    os.utime(plot, ns=(written, written + 10**11))
    assert "scores.png" in refusal(capsys, "compare", "runs", "out=paper")
    os.utime(plot, ns=(written, written))
    main(["compare", "runs/b", "out=paper"])
    assert "grpo" not in (out / "comparison.csv").read_text()
