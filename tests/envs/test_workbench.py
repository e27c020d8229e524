import json
import shutil

import pytest

from reflectgym import InputError, Status
from reflectgym.envs import make_env
from reflectgym.envs.workbench.tools import FUNCTIONS, spec_of
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.envs.suite import FIXTURE_ENVS, oracle_failures, play
from tests.envs.suite_data import write_json, write_workbench

ADA, BRAM = "ada.marsh@example.com", "bram.reed@example.com"
DELETE, FORWARD, REPLY, NOTHING = "email-0", "email-2", "email-4", "email-14"
CRM, BOARD = "customer_relationship_manager", "project_management"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return FIXTURE_ENVS["workbench"](tmp_path_factory.mktemp("office"), split="all")


def call(name, *values):
    return name, dict(zip(spec_of(name).parameters["properties"], values, strict=False))


def solves(env, task_id, *calls):
    return play(env, task_id, *calls, answer="done").metrics["success"] == 1


@pytest.mark.parametrize(
    ("look_up", "expected"),
    [
        (call("company_directory_find_email_address", "Bram"), BRAM),
        (call("email_search_emails", "ada", "", "", 2, 1), "Rows 2-2 of 2\n"),
        (call("email_search_emails", "ada", "2023-11-20", "2023-11-20"), "Rows 1-1 of 1\n"),
        (call("calendar_search_events", "", "2023-12-04 10:30:00", "2023-12-04"), "00000007 | Review"),
        (call("analytics_get_visitor_information_by_id", "0001"), "Rows 1-2 of 2\n"),
        (call("analytics_total_visits_count"), "2023-11-01: 2\n2023-11-02: 1"),
        (call("analytics_engaged_users_count"), "2023-11-01: 1\n2023-11-02: 0"),
        (call("analytics_traffic_source_count", "", "", "referral"), "2023-11-01: 1\n2023-11-02: 0"),
        (call("analytics_get_average_session_duration", "", "2023-11-01"), "2023-11-01: 7.5"),
        (call(f"{BOARD}_search_tasks", "login", BRAM), "00000003 | Fix login"),
        (call(f"{CRM}_search_customers", "cleo", "", "", "won"), "No results."),
    ],
)
def test_a_look_up_reads_the_tables_and_costs_nothing(env, look_up, expected):
    episode = play(env, NOTHING, look_up, answer="done")
    assert expected in episode.results[0].text
    assert episode.results[0].neutral
    assert episode.metrics["success"] == 1


@pytest.mark.parametrize(
    ("write", "read", "expected"),
    [
        (
            call("email_forward_email", "00000002", BRAM),
            call("email_get_email_information_by_id", "00000003", "subject"),
            "FW: Lunch",
        ),
        (
            call("calendar_create_event", "Plan", ADA, "2023-12-01 09:00:00", "45"),
            call("calendar_get_event_information_by_id", "00000008", "duration"),
            "45",
        ),
        (
            call("calendar_update_event", "00000007", "event_name", "Retro"),
            call("calendar_search_events", "retro"),
            "00000007",
        ),
        (
            call(f"{BOARD}_create_task", "Draw", ADA, "Backlog", "2023-12-08", "Design"),
            call(f"{BOARD}_get_task_information_by_id", "00000004", "board"),
            "Design",
        ),
        (call(f"{BOARD}_delete_task", "00000003"), call(f"{BOARD}_search_tasks"), "No results."),
        (
            call(f"{CRM}_add_customer", "Dov", ADA, "Won"),
            call(f"{CRM}_search_customers", "dov"),
            f"{ADA} | Dov",
        ),
        (call(f"{CRM}_delete_customer", "00000004"), call(f"{CRM}_search_customers"), "No results."),
    ],
)
def test_a_write_changes_its_own_episode_alone(env, write, read, expected):
    episode = play(env, NOTHING, write, read, answer="done")
    assert expected in episode.results[1].text
    assert episode.results[0].wasted
    assert episode.metrics["success"] == 0
    assert play(env, NOTHING, read).results[0].text != episode.results[1].text


@pytest.mark.parametrize(
    "refused",
    [
        call("email_delete_email", "2"),
        call("email_send_email", "ada", "Hi", "Hello"),
        call("calendar_update_event", "00000007", "event_start", "2023-12-04T10:00"),
        call(f"{BOARD}_update_task", "00000003", "list_name", "completed"),
        call(f"{CRM}_update_customer", "00000004", "customer_id", "00000009"),
    ],
)
def test_a_refused_write_changes_nothing(env, refused):
    episode = play(env, NOTHING, refused, answer="done")
    assert (episode.results[0].status, episode.metrics["success"]) == (Status.FAILED, 1)


def test_the_final_state_is_scored_and_not_the_path(env):
    forwards = [call("email_forward_email", "00000002", to) for to in (BRAM, ADA)]
    assert solves(env, FORWARD, *forwards)
    assert not solves(env, FORWARD, *forwards, forwards[0])
    by_hand = play(env, REPLY, call("email_send_email", ADA, "LUNCH", "yes"), answer="done")
    assert (by_hand.metrics["success"], by_hand.met) == (1, {0})
    there_and_back = [
        call(f"{CRM}_update_customer", "00000004", "status", stage) for stage in ("Won", "Lead")
    ]
    assert solves(env, NOTHING, *there_and_back)
    assert not solves(
        env, NOTHING, call("analytics_create_plot", "2023-11-01", "2023-11-02", "total_visits", "bar")
    )


def test_doing_nothing_solves_the_tasks_whose_gold_changes_nothing(env):
    assert [task.id for task in env.tasks if solves(env, task.id)] == [f"email-{n}" for n in range(12, 16)]


def test_no_template_is_in_two_splits(env):
    templates = [{task.extra["template"] for task in tasks} for tasks in env.splits.values()]
    assert sum(map(len, templates)) == len(set.union(*templates)) == 8


def test_a_demonstration_reads_an_id_or_an_address_before_it_uses_one(env):
    shown = demonstrations(env, 100, seed=0, mistakes=0, noise=0)
    assert len(shown) == 12
    for one in shown:
        seen = one.episode.task.question
        for result in one.episode.results:
            assert all(v in seen for v in result.call.arguments.values() if "@" in v or v.startswith("0000"))
            seen += result.text


def test_extra_tools_hide_the_real_ones(env, tmp_path):
    assert play(env, DELETE).prompt.count("\n- ") == 27
    extra = [{"name": f"spam_{n}", "description": "Delete my last email from a list."} for n in range(200)]
    hidden = FIXTURE_ENVS["workbench"](
        tmp_path, split="all", k=5, extra_tools=write_json(tmp_path / "x.json", extra)
    )
    assert "email_delete_email" not in play(hidden, DELETE).prompt
    assert oracle_failures(hidden) == []
    session = hidden.begin(hidden.tasks[0])
    spam = next(name for name in session.toolbox.candidates if name.startswith("spam"))
    assert play(hidden, DELETE, (spam, {})).results[0].status == Status.FAILED


def test_a_clone_of_the_repository_and_the_download_are_read(env, tmp_path, monkeypatch):
    processed = write_workbench(tmp_path / "data" / "processed")

    def download(urls):
        assert {str(file.relative_to(processed)) for file in processed.rglob("*.csv")} <= set(urls)
        return processed

    monkeypatch.setattr("reflectgym.envs.workbench.data.download_files", download)
    assert make_env("workbench", split="all").tasks == env.tasks
    (tmp_path / "data" / "raw").mkdir()
    shutil.move(processed / "email_addresses.csv", tmp_path / "data" / "raw")
    assert make_env("workbench", data=tmp_path, split="all").tasks == env.tasks


def test_gold_is_parsed_and_never_executed(tmp_path):
    file = write_workbench(tmp_path) / "queries_and_answers" / "email_queries_and_answers.csv"
    file.write_text("query,answer,base_template\nHi,['print(x=1)'],Hi\n")
    with pytest.raises(InputError, match=r"task 1 .* no call of a WorkBench tool"):
        make_env("workbench", data=tmp_path)


def test_doing_nothing_on_the_real_tasks(real_data):
    env = make_env("workbench", data=real_data / "workbench", split="all")
    solved = [task for task in env.tasks if solves(env, task.id)]
    assert solved == [task for task in env.tasks if not task.needs]
    assert len(solved) == 124  # 122 list no call, and 2 set a field to the value that it has


def test_the_tools_take_the_published_arguments(real_data):
    published = json.loads((real_data / "workbench" / "tools_openai_responses.json").read_text())
    assert {tool["name"] for tool in published} == set(FUNCTIONS)
    for tool in published:
        ours, theirs = spec_of(tool["name"]).parameters, tool["parameters"]
        assert set(ours.get("required", ())) == set(theirs["required"])
        assert all(ours["properties"][name]["type"] == p["type"] for name, p in theirs["properties"].items())
