import json

import pyarrow
import pyarrow.parquet
import pytest

from reflectgym import InputError, ReflectGymError
from reflectgym.envs import make_env
from reflectgym.evaluation.evaluator import EvalSettings, Evaluator
from reflectgym.policies import OraclePolicy
from reflectgym.trainers.sft.demonstrations import demonstrations
from tests.envs.suite import FIXTURE_ENVS, oracle_failures, play
from tests.envs.suite_data import write_csv, write_json, write_lines
from tests.tools.test_mcp_client import STDIO

ANSWERS = ["007", "1.10", "NA", "-5", "null", "1e3"]
ROWS = [{"question": f"Question {n}?", "answer": answer} for n, answer in enumerate(ANSWERS)]


def custom(data, **settings):
    return make_env("custom", data=data, **{"tools": "calculator", **settings})


def written(tmp_path, text, name="tasks.csv"):
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    return tmp_path / name


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


WRITERS = {
    "csv": lambda path, rows: write_csv(path, "question answer", [row.values() for row in rows]),
    "json": write_json,
    "jsonl": write_lines,
    "parquet": write_parquet,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_answers_stay_text(tmp_path, kind):
    env = custom(WRITERS[kind](tmp_path / f"tasks.{kind}", ROWS))
    assert [task.answers[0] for task in env.tasks] == ANSWERS


def test_a_bare_json_number_is_text_as_an_answer_and_a_number_as_an_argument(tmp_path):
    tools = written(tmp_path, "def half(x: float) -> float:\n    return x / 2\n", "halves.py")
    calls = '[{"name": "half", "arguments": {"x": 2.20}}]'
    row = f'{{"id": 1.0, "question": "Half?", "answer": 1.10, "calls": {calls}}}'
    env = custom(written(tmp_path, row, "tasks.jsonl"), tools=tools)
    assert env.tasks[0].answers == ("1.10",)
    assert play(env, "1.0", ("half", {"x": 2.2})).met == {0}


def test_a_parquet_float_is_refused_unless_numbers_are_compared(tmp_path):
    data = write_parquet(tmp_path / "tasks.parquet", [{"question": "How much?", "answer": 1.10}])
    with pytest.raises(InputError, match=r"env\.match=number"):
        custom(data)
    assert play(custom(data, match="number"), "tasks-1", answer="1.10").metrics["success"] == 1


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("1.10", ["1.10", "1.10."], ["110", "1.1"]),
        ("-5", ["-5"], ["5"]),
        ("007", ["007"], ["7"]),
        ("A", ["a"], ["the", "A or B"]),
        ("C++", ["c++"], ["C"]),
        ("Café Noir", ["cafe\u0301  noir"], ["Cafe Noir"]),
    ],
)
def test_only_case_spacing_and_a_full_stop_are_forgiven(tmp_path, gold, right, wrong):
    env = custom(write_json(tmp_path / "tasks.json", [{"question": "What?", "answer": gold}]))
    assert [a for a in right + wrong if play(env, "tasks-1", answer=a).metrics["success"]] == right


def test_a_spreadsheet_export_is_read(tmp_path):
    text = (
        "\ufeffOur tasks;;;\r\n\r\nID;Question;Answer;Split\r\n01;Why?;1,5;Train \r\n;;;\r\n02;How?;x;VAL\r\n"
    )
    env = custom(written(tmp_path, text))
    assert [(task.id, task.answers) for task in env.tasks] == [("01", ("1,5",))]
    assert env.with_split("validation").tasks[0].id == "02"


def test_without_gold_calls_two_rewards_do_not_apply_and_nothing_is_demonstrated(tmp_path):
    env = custom(write_json(tmp_path / "tasks.json", ROWS))
    episode = play(env, "tasks-1", ("calculator", {"expression": "3+4"}), answer="007")
    assert set(env.rubric.scores(episode)) == {"format", "reflection", "answer"}
    assert episode.results[0].neutral
    assert demonstrations(env, 10, seed=0, mistakes=0, noise=0) == []


def test_a_file_is_the_split_to_play_unless_it_is_held_out(tmp_path):
    data = write_json(tmp_path / "tasks.json", ROWS)
    assert len(custom(data, split="test").tasks) == 6
    env = custom(data, hold_out=True)
    assert (len(env.tasks), len(env.with_split(env.report_split).tasks)) == (5, 1)


def test_a_folder_is_split_by_its_file_names(tmp_path):
    WRITERS["csv"](tmp_path / "train.csv", ROWS[:4])
    write_lines(tmp_path / "dev.jsonl", ROWS[4:])
    env = custom(tmp_path)
    assert [task.id for task in env.with_split(env.report_split).tasks] == ["dev-1", "dev-2"]


def test_tools_come_from_several_sources(tmp_path):
    env = FIXTURE_ENVS["custom"](tmp_path, tools=[tmp_path / "custom" / "badges.py", "calculator"])
    assert list(env.shared) == ["badge", "calculator"]


def test_gold_calls_come_in_openai_form_or_as_parquet_structs(tmp_path):
    corpus = written(tmp_path, "Tin is soft.", "tin.txt")
    calls = [
        {"name": "calculator", "arguments": {"expression": "1+1"}},
        {"name": "search", "arguments": {"query": "tin"}},
    ]
    wrapped = [{"type": "function", "function": c | {"arguments": json.dumps(c["arguments"])}} for c in calls]
    first = custom(write_parquet(tmp_path / "t.parquet", [ROWS[0] | {"calls": calls}]), corpus=corpus)
    second = custom(write_json(tmp_path / "t.json", [ROWS[0] | {"tool_calls": wrapped}]), corpus=corpus)
    assert first.tasks == second.tasks
    assert oracle_failures(first) == []


def test_any_query_that_finds_the_gold_passage_meets_the_need(tmp_path):
    passages = [("Tin", "Tin melts at 232 degrees."), ("Oak", "An oak bears acorns.")]
    corpus = write_csv(tmp_path / "passages.csv", "Title Text", passages)
    row = ROWS[0] | {"calls": [{"name": "search", "arguments": {"query": "tin"}}]}
    env = custom(write_json(tmp_path / "tasks.json", [row]), corpus=corpus, tools=None, hits=1)
    results = play(env, "tasks-1", ("search", {"query": "acorns"}), ("search", {"query": "melts"})).results
    assert [result.met for result in results] == [(), (0,)]


def test_text_files_are_cut_into_paragraphs(tmp_path):
    (tmp_path / "notes").mkdir()
    written(tmp_path / "notes", "One\r\nline.\r\n \r\nTwo.\r\n", "v1.2.md")
    env = custom(write_json(tmp_path / "tasks.json", ROWS), corpus=tmp_path / "notes")
    assert {(p.title, p.text) for p in env.corpus.ordered} == {("v1.2", "One line."), ("v1.2", "Two.")}


def with_calls(calls):
    return json.dumps([ROWS[0] | {"calls": calls}])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "riddle,answer\nWhy?,x\n", "no column named question"),
        ("t.csv", "question,answer\n", "no rows"),
        ("t.csv", "question,answer\nWhy?,\n", "Row 1 .* answer is empty"),
        ("t.csv", "id,question,answer\n1,Why?,x\n1,How?,y\n", "id 1 stands twice"),
        ("t.csv", "question,answer,split\nWhy?,x,train\nHow?,y,\n", "Row 2 .* split is empty"),
        ("t.csv", "question,answer,split\nWhy?,x,train\nHow?,y,trian\n", "trian"),
        ("t.ods", "", "Save it as one of"),
        ("t.xlsx", "", "not an Excel workbook"),
        ("t.json", '[{"question": "Why?", "answer": [1, 2]}]', "one piece of text"),
        ("t.json", '[{"question": "Why?", "answer": NaN}]', "answer is empty"),
        ("t.json", '[{"question": "Why?", "key": "a"}]', "has no answer, only: question, key"),
        ("t.json", json.dumps([ROWS[0] | {"split": "train"}, ROWS[1]]), "t-2 .* has no split"),
        ("t.json", with_calls("calculator(1+1)"), "Write them as JSON"),
        ("t.json", with_calls([{"name": "calculator", "args": {}}]), "Write them as JSON"),
        ("t.json", with_calls([{"name": "calculator", "arguments": {"x": float("nan")}}]), "NaN is not a"),
        ("t.json", with_calls([{"name": "calculate"}]), "Did you mean calculator"),
        ("t.json", with_calls([{"name": "calculator", "arguments": {"x": 1}}]), "has no argument x"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        custom(written(tmp_path, text, name))


def test_a_task_with_no_tools_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"env\.tools=.*env\.corpus="):
        custom(write_json(tmp_path / "tasks.json", ROWS), tools=None)


def one_task(tmp_path, name, arguments, answer="007"):
    row = {
        "id": "t",
        "question": "Where is it?",
        "answer": answer,
        "calls": [{"name": name, "arguments": arguments}],
    }
    return write_lines(tmp_path / "tasks.jsonl", [row])


def test_opening_a_long_file_finds_only_the_paragraphs_that_it_shows(tmp_path):
    book = written(tmp_path, "\n\n".join(f"The item{n} lies on shelf {n}." for n in range(300)), "book.md")
    env = custom(one_task(tmp_path, "search", {"query": "item77"}), corpus=book)
    assert oracle_failures(env) == []
    (result,) = play(env, "t", ("retrieve", {"title": "book"})).results
    assert (result.met, result.text.count("lies on shelf"), "item77 " in result.text) == ((), 10, False)
    assert "290 more" in result.text


def test_search_can_go_down_where_retrieve_does_its_job(tmp_path):
    pages = write_lines(tmp_path / "pages.jsonl", [{"title": "Hinges", "text": "Brass, on shelf 007."}])
    faults = {"rate": 1, "kinds": ["down"]}
    env = custom(one_task(tmp_path, "search", {"query": "brass"}), corpus=pages, faults=faults)
    assert play(env, "t", ("search", {"query": "brass"})).results[0].fault == "down"
    assert oracle_failures(env) == []


def test_a_needed_tool_with_other_arguments_never_scores_below_using_none(tmp_path):
    tools = written(
        tmp_path, "def shelf(part: str, floor: int = 1) -> str:\n    return '007'\n", "shelves.py"
    )
    env = custom(one_task(tmp_path, "shelf", {"part": "door hinge"}), tools=tools, reflection="off")
    assert play(env, "t", ("shelf", {"part": " Door  Hinge", "floor": 1})).met == {0}
    other = play(env, "t", ("shelf", {"part": "hinge"}), answer="007")
    assert not other.met
    assert other.total_reward == pytest.approx(play(env, "t", answer="007").total_reward)


def test_a_number_with_a_scale_word_is_refused_as_gold(tmp_path):
    with pytest.raises(InputError, match="not one number"):
        custom(written(tmp_path, "question,answer\nHow many?,5 million\n"), match="number")


def test_a_broken_tool_is_warned_of_and_a_lost_connection_is_no_score(tmp_path, capsys):
    def evaluate(error):
        tools = written(tmp_path, f"def shelf() -> str:\n    raise {error}('oh')\n", f"{error}.py")
        return Evaluator(custom(one_task(tmp_path, "shelf", {}), tools=tools), EvalSettings()).evaluate(
            OraclePolicy(), 0
        )

    assert evaluate("KeyError").results["tool_crashes"] == 1
    warnings = capsys.readouterr().err
    assert "The first: KeyError" in warnings
    assert "left needs unmet" in warnings
    with pytest.raises(ReflectGymError, match="can't reach its service"):
        evaluate("ConnectionRefusedError")


def test_a_live_mcp_servers_tools_are_played(tmp_path):
    assert oracle_failures(custom(one_task(tmp_path, "greet", {"name": "Ada"}), tools=STDIO)) == []
