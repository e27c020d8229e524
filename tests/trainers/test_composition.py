"""Questions over two pages, from a scripted model's parts."""

import json
import random

import pytest

from reflectgym.envs import make_env
from reflectgym.storage.saves import ResumeFolder
from reflectgym.trainers.autoact import composition
from reflectgym.trainers.autoact.grounding import Grounding, Page
from reflectgym.trainers.autoact.questions import Dropped, read_pairs
from reflectgym.trainers.autoact.self_instruct import SelfInstruct
from reflectgym.trainers.autoact.settings import AutoActSettings
from reflectgym.trainers.autoact.stages import NothingMade
from tests.helpers import PAGES
from tests.retrievers.tiny import save_tiny_encoder
from tests.scripted_models import RespondingModel, write_part
from tests.trainers.test_self_instruct import BRIEF

FILM = Page("Glass Harbour (film)", "Glass Harbour is a 1987 Polish film directed by Ines Vale.")
DIRECTOR = Page("Ines Vale", "Ines Vale is a Polish painter from Kettle Bay.")
ASKED = "Where is Ines Vale from?"
LINK = "Ines Vale is the director of Glass Harbour."
OLD = Page("Tobias Quill", "Tobias Quill (born 2 May 1931) is an Irish writer.")
YOUNG = Page("Mara Holt", "Mara Holt (born 1961) is a Danish writer.")
PEER = Page("Sean Rook", "Sean Rook (born 1940) is an Irish writer.")


def card(year, origin="Irish"):
    return f"Kind: writer\nPlural: writers\nOrigin: {origin}\nBegan: born in {year}"


class Shelf:
    """Stands in for the walk through a corpus."""

    def __init__(self, first, *others):
        self.first, self.others = first, others

    def page(self, generator):
        return self.first

    dated_page = page

    def linked_pages(self, generator):
        return self.first, self.others[0]

    def pages_like(self, words, page, generator):
        return iter(self.others)


def written(kind, pages, *replies, seed=0):
    writing = composition.WRITERS[kind](Shelf(*pages), random.Random(seed))
    next(writing)
    with pytest.raises(StopIteration) as end:
        for reply in replies:
            writing.send(reply)
    return end.value.value


@pytest.mark.parametrize("seed", range(5))
def test_a_bridge_hides_its_subject_and_asks_what_only_the_second_page_says(seed):
    pair = written("bridge", [FILM, DIRECTOR], ASKED, "Kettle Bay", LINK, seed=seed)
    assert (pair.question, pair.answer) == ("Where is the director of Glass Harbour from?", "Kettle Bay")
    assert pair.pages == ("Glass Harbour (film)", "Ines Vale")


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        (["Where is she from?"], "malformed"),
        (["Where is Ines Vale from"], "malformed"),
        ([ASKED, "Polish"], "not_read_back"),
        ([ASKED, "Kettle Bay, Peru"], "not_read_back"),
        ([ASKED, "Kettle Bay", "She directed it."], "malformed"),
        ([ASKED, "Kettle Bay", "Ines Vale is a Polish painter."], "one_page"),
        ([ASKED, "Kettle Bay", "Ines Vale is the Ines Vale of Glass Harbour."], "one_page"),
    ],
)
def test_a_bridge_that_one_page_answers_is_dropped(replies, reason):
    with pytest.raises(Dropped) as dropped:
        written("bridge", [FILM, DIRECTOR], *replies)
    assert dropped.value.args[0] == reason


@pytest.mark.parametrize(
    "pages",
    [
        [
            Page(FILM.title, "Glass Harbour is by the Polish painter Ines Vale of Kettle Bay."),
            DIRECTOR,
        ],
        [FILM, Page(DIRECTOR.title, "Ines Vale, from Kettle Bay, is the director of Glass Harbour.")],
    ],
)
def test_no_bridge_is_asked_where_either_page_says_it_all(pages):
    with pytest.raises(Dropped, match="one_page"):
        written("bridge", pages)


@pytest.mark.parametrize(
    ("title", "is_meant"),
    [("Ines Vale", True), ("Ines Vale (Polish film)", True), ("Ines Vale (Polish rugby player)", False)],
)
def test_a_namesake_is_not_taken_for_the_page_that_is_named(title, is_meant):
    assert FILM.means(Page(title, DIRECTOR.text)) == is_meant


def test_a_preamble_never_names_the_hidden_subject(monkeypatch):
    monkeypatch.setattr(composition, "HAS_A_PREAMBLE", 1)
    longer = Page(FILM.title, "Glass Harbour (Szklany port) is a Polish film. Ines Vale directed it.")
    short, long = (written("bridge", [page, DIRECTOR], ASKED, "Kettle Bay", LINK) for page in (FILM, longer))
    assert long.question == f"Glass Harbour is a Polish film. {short.question}"


def test_a_comparison_is_answered_from_the_years_and_not_by_place():
    pairs = [written("comparison", [OLD, YOUNG], card(1931), card(1961), seed=seed) for seed in range(30)]
    for pair in pairs:
        asks_for_the_older = "first" in pair.question or "earlier" in pair.question
        assert pair.answer == (OLD if asks_for_the_older else YOUNG).name
    assert len({(pair.answer, pair.question.endswith(f"{pair.answer}?")) for pair in pairs}) == 4


@pytest.mark.parametrize("other", [card(1962), card("1961").replace("born", "founded"), "Pardon?"])
def test_a_year_that_the_page_lacks_or_of_another_event_is_not_compared(other):
    with pytest.raises(Dropped, match="unsupported"):
        written("comparison", [OLD, YOUNG], card(1931), other)


def test_pages_that_name_each_other_are_not_compared():
    pupil = Page("Mara Holt", "Mara Holt (born 1961) is a writer, and a pupil of Tobias Quill.")
    with pytest.raises(Dropped, match="no_partner"):
        written("comparison", [OLD, pupil], card(1931))


def test_yes_and_no_are_both_made_and_true():
    pages = [OLD, YOUNG, PEER, DIRECTOR]
    pairs = [written("yes_no", pages, card(1931), seed=seed) for seed in range(40)]
    for pair in pairs:
        wanted = "Irish writer" if "Irish" in pair.question else "writer"
        both = all(wanted in page.text for page in pages if page.name in pair.question)
        assert len(pair.pages) == 2 and pair.answer == ("yes" if both else "no")
    assert 12 <= sum(pair.answer == "yes" for pair in pairs) <= 28


@pytest.fixture
def write(hotpot, tmp_path):
    encoder = str(save_tiny_encoder(tmp_path / "encoder"))

    def write(folder, model, kinds, env=None):
        env, settings = (
            env or hotpot(),
            AutoActSettings(questions=20, per_round=2, encoder=encoder, similarity=1),
        )
        grounding = Grounding(env, [BRIEF.posed(env, BRIEF.examples[0])], settings)
        (folder := tmp_path / folder / "questions").mkdir(parents=True)
        job = SelfInstruct(model, env, BRIEF, settings, grounding, kinds, [], (), 0)
        return job.write(folder, ResumeFolder(tmp_path / "resume")), read_pairs(folder)

    return write


def test_bridges_follow_the_corpus_s_links_until_they_run_out_and_resume_alike(write, capsys):
    counts, pairs = write("first", RespondingModel(write_part), ["bridge"])
    assert 2 <= counts["kept"] == len(pairs) == len({pair.pages[1] for pair in pairs})
    for pair in pairs:
        first, second = ("".join(PAGES[title]) for title in pair.pages)
        assert pair.pages[1] in first and pair.pages[1] not in pair.question and pair.answer in second
        assert pair.answer not in first and pair.pages[0] not in second
    assert "No more bridge questions" in capsys.readouterr().err
    assert write("again", RespondingModel(lambda _: pytest.fail("asked twice")), ["bridge"]) == (
        counts,
        pairs,
    )


def test_a_search_that_shows_no_titled_pages_says_what_to_set(write, tmp_path):

    def search(query: str) -> str:
        """Find a note."""
        return f"[Note] A note on {query}."

    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "Q?", "answer": "A"}))
    env = make_env("custom", data=tmp_path / "train.jsonl", tools=[search])
    with pytest.raises(NothingMade, match=r"algo.kinds=\[single\]"):
        write("none", RespondingModel(write_part), ["bridge"], env)
