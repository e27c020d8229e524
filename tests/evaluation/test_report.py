"""The report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from reflectgym.cli.main import main
from reflectgym.envs import make_env
from reflectgym.evaluation.failures import outcome
from reflectgym.evaluation.report.html import write_run_report
from tests.helpers import answer, call, play
from tests.runs import renamed, rl_lines, scoring, write_run

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- {{ 7*7 }} \ud83d"
BOTH = [call("retrieve", title="Glass Harbour"), call("retrieve", title="Inés Oyarzún")]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("no Chromium or Chrome is on the PATH")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def page(browser):
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith(".html") or trouble.append(request.url))
    yield page
    page.close()
    assert trouble == []


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([answer("Łódź")], "solved"),
        ([*BOTH, answer("Paris")], "wrong answer"),
        ([*BOTH, *["Hm."] * 4], "no answer"),
        ([BOTH[0], call("search", query="eels"), answer("x")], "retrieval miss"),
        ([BOTH[0], call("retrieve", name="Inés Oyarzún"), answer("x")], "wrong arguments"),
        ([call("search", query="eels"), BOTH[0], answer("x")], "retrieval miss"),
        ([BOTH[0], call("browse", query="Inés Oyarzún"), answer("x")], "wrong tool"),
        ([call("browse", query="x"), BOTH[0], answer("x")], "stopped early"),
    ],
)
def test_why_an_episode_failed(hotpot, actions, expected):
    assert outcome(play(hotpot(), actions)) == expected


def test_a_fault_that_was_not_got_over_and_a_tool_that_was_never_offered(hotpot):
    assert outcome(play(hotpot(faults={"rate": 1}), [BOTH[0], answer("x")])) == "no recovery"
    world = make_env("toolworld", tools=200, k=1, hops=[3], train_tasks=1)
    assert outcome(play(world, [answer("x")])) == "retrieval miss"


def test_a_run_is_browsed_and_its_text_stays_text(page, hotpot, tmp_path):
    env = hotpot()
    episodes = [
        play(env, [BOTH[0], call("retrieve", "useful", title="Inés Oyarzún"), answer("Łódź", "useful")]),
        play(env, [call("search", query=MARKUP), answer(MARKUP)], env.tasks[1]),
    ]
    run = write_run(tmp_path / "<b>run", episodes, log=rl_lines([0.1, 0.4, float("nan"), 0.6]), note=MARKUP)
    page.goto(write_run_report(run).as_uri())
    assert page.locator("h1").inner_text() == "<b>run"
    assert page.locator("#charts polygon").count() == 3
    page.select_option("#axis", "tokens")
    assert "200" in page.locator("#charts svg").first.text_content()
    assert "retrieval miss 1" in page.inner_text("#failures")

    page.select_option("#outcome", "solved")
    page.click(".episode summary")
    page.wait_for_selector(".episode dl")
    shown = page.inner_text(".episode")
    assert all(
        text in shown for text in ("useful, continue", '{"title": "Inés', "born in Łódź", "answer +1.000")
    )
    page.select_option("#outcome", "")
    page.fill("#search", "ONERROR strait")
    assert page.inner_text("#count") == "1 of 2"
    page.click(".episode summary")
    page.wait_for_selector(".episode dl")
    assert MARKUP[:-1] in page.inner_text(".episode")
    assert page.locator("img").count() == 0


def test_negative_parts_are_drawn_and_returns_of_two_versions_are_not(page, tmp_path):
    episodes = scoring([1])
    episodes[0].steps[0].rewards = {"answer": 0.5, "format": -0.25}
    page.goto(write_run_report(write_run(tmp_path / "runs/old", episodes, log=rl_lines([0, 1]))).as_uri())
    parts = page.locator("#rewards .bar span")
    assert parts.all_inner_texts() == ["0.50", "-0.25"]
    assert [part.evaluate("part => part.style.width") for part in parts.all()] == ["100%", "50%"]

    write_run(tmp_path / "runs/new", episodes, "dapo", log=rl_lines([0, 1]), rewards_version=2)
    main(["report", str(tmp_path / "runs"), f"out={tmp_path / 'both.html'}"])
    page.goto((tmp_path / "both.html").as_uri())
    assert page.locator("#charts figcaption").all_inner_texts() == ["success", "entropy"]
    assert page.locator(".episode").count() == 2 and "part of the return" not in page.inner_text("body")


@pytest.mark.slow
def test_ten_thousand_episodes_are_searched_and_only_a_page_is_drawn(page, hotpot, tmp_path):
    episode = play(hotpot(), [BOTH[0], answer("x")])
    for algo in ("grpo", "dapo"):
        write_run(tmp_path / algo, [renamed(episode, f"task-{n}-") for n in range(5000)], algo)
    main(["report", str(tmp_path), f"out={tmp_path / 'both.html'}"])
    page.goto((tmp_path / "both.html").as_uri())
    assert (page.inner_text("#count"), page.locator(".episode").count()) == ("10000 of 10000", 50)
    page.click("#more")
    assert page.locator(".episode").count() == 100
    page.fill("#search", "task-4999-")
    assert page.inner_text("#count") == "2 of 10000"
    page.select_option("#method", "dapo")
    assert page.inner_text("#count") == "1 of 10000"


def test_a_training_groups_episodes_stand_side_by_side_as_text(tmp_path, page):
    def episode(total, advantage, shared):
        step = {
            "action": MARKUP,
            "observation": "Done.",
            "rewards": {"answer": total},
            "advantage": advantage,
        }
        step["advantage_range"] = [advantage, advantage + shared]
        return {"return": total, "success": total, "shared_steps": shared, "steps": [step]}

    run = write_run(tmp_path / "run", scoring([1, 0]))
    task = {"task_id": "t", "question": MARKUP, "gold": ["Bo"]}
    groups = [[episode(0, -0.7, 1), episode(1, 0.7, 0)], [episode(1, 0, 0)]]
    run.write("groups.jsonl", [{"step": 1 + 4 * i, **task, "episodes": own} for i, own in enumerate(groups)])
    page.goto(write_run_report(run).as_uri())
    best, worst = page.locator(".column").all()
    assert "Advantage +0.700\nanswer +1.000" in best.inner_text() and "<img src=x" in best.inner_text()
    assert "-0.700 (-0.700 to +0.300)" in worst.inner_text() and "shared" in worst.inner_text()
    assert best.bounding_box()["y"] == worst.bounding_box()["y"] and page.title() != "ran"
    page.select_option("#group", label="Step 5")
    assert page.locator(".column").count() == 1
