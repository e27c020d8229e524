from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from reflectgym import InputError, Status
from reflectgym.envs import make_env
from reflectgym.rewards.grading.text import chosen_letter
from tests.envs.suite import FIXTURE_ENVS, play
from tests.envs.suite_data import science_problem, write_json, write_scienceqa

LOOK = ("image_to_text", {})


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        *[(answer, "B") for answer in ("B", "b", "(B)", "B.", "(B) a cork", "B: A cork.", "a cork")],
        *[
            (answer, None)
            for answer in ("A or B", "A, B", "AB", "(A) (B)", "A. B", "(A) a cork", "C", "cork")
        ],
    ],
)
def test_an_answer_names_one_option_or_none(answer, letter):
    assert chosen_letter(answer, ["an iron nail", "a cork"]) == letter


def test_options_that_differ_only_in_case_are_told_apart():
    choices = ["Dear Sam,", "dear Sam,"]
    assert [chosen_letter(a, choices) for a in (*choices, "DEAR SAM,")] == ["A", "B", None]


def test_search_covers_train_lectures_alone(tmp_path):
    env = FIXTURE_ENVS["scienceqa"](tmp_path, split="test")
    assert [passage.text for passage in env.corpus.ordered] == ["A magnet will attract iron and steel."]
    assert "SOLUTION" not in repr(env.splits)
    (result,) = play(env, "11", ("search", {"query": "compass magnet"})).results
    assert result.neutral  # its own lecture is held out, so no label judges the search


def test_the_published_caption_and_ocr_are_read(tmp_path):
    env = FIXTURE_ENVS["scienceqa"](tmp_path, split="test")
    assert play(env, "10", LOOK).results[0].text == "A tray, 0.\nText in the image: Fe"
    assert play(env, "11", LOOK).results[0].status == Status.FAILED
    assert [task.tags["grades"] for task in env.tasks] == ["5-8", "9-12"]


def test_a_copy_leaves_train_and_the_same_text_over_another_picture_stays(tmp_path):
    twin = science_problem("Kip", "train", image="image.png", hint="Look at the tray.")
    shuffled = twin | {"choices": ["a cork", "an iron nail"], "answer": 1}
    # In the fixture, ids that end alike have the same picture.
    env = make_env("scienceqa", data=write_scienceqa(tmp_path, **{"20": twin, "30": shuffled, "21": twin}))
    assert {"20", "30", "21"} & {task.id for task in env.tasks} == {"21"}


def test_the_download_holds_the_autoact_set(tmp_path, monkeypatch):
    def download(urls):
        assert all(url.endswith(name.rpartition("/")[2]) for name, url in urls.items())
        assert {str(f.relative_to(tmp_path)) for f in write_scienceqa(tmp_path).rglob("*.json")} <= set(urls)
        return tmp_path

    monkeypatch.setattr("reflectgym.envs.scienceqa.download_files", download)
    env = make_env("scienceqa", split="autoact")
    episode = play(env, "900", LOOK, answer="B")
    assert episode.prompt.endswith(
        "Context: Think of a forge.\nIt comes with a picture.\nOptions: (A) wool (B) tin"
    )
    assert (episode.results[0].text, episode.metrics["success"]) == ("An anvil.", 1)


def test_a_picture_with_no_caption_is_really_read(tmp_path, monkeypatch):
    monkeypatch.setattr("reflectgym.envs.scienceqa.describe_image", lambda image: f"Read {image!r}")
    for split in ("train", "validation", "test"):
        rows = [science_problem(split, split, image={"bytes": b"PNG", "path": None})]
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(rows), tmp_path / f"{split}-00000-of-00001-ab.parquet"
        )
    env = make_env("scienceqa", data=tmp_path, split="test")
    assert play(env, "test-0", LOOK).results[0].text == "Read b'PNG'"
    assert env.protocol(env.tasks)["pictures"] == ["read"]


def test_a_picture_with_neither_caption_nor_file_is_refused(tmp_path):
    write_json(tmp_path / "problems.json", {"1": science_problem("Ada", "train", image="image.png")})
    with pytest.raises(InputError, match=r"Problem 1 .* no caption .* no picture at"):
        make_env("scienceqa", data=tmp_path)


def test_the_real_autoact_set_has_its_bands_and_its_floor(real_data):
    env = make_env("scienceqa", data=real_data / "scienceqa", split="autoact")
    assert Counter(task.tags["grades"] for task in env.tasks) == {"1-4": 120, "5-8": 120, "9-12": 120}
    assert sum(task.answers == ("A",) for task in env.tasks) / 360 == pytest.approx(0.414, abs=0.001)
    official = {task.id: task for task in env.splits["test"]}
    both = [task for task in env.tasks if task.id in official]
    assert both
    assert all(task.extra["identity"] == official[task.id].extra["identity"] for task in both)
