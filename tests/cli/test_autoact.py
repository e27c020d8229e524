"""The whole pipeline, with a scripted meta-agent behind a server and a small random model to train."""

import csv
import json
import random
import re
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from reflectgym.cli.main import main
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.experiment.sweeps.paper_tables import table_jobs
from reflectgym.io.files import read_records
from reflectgym.policies.agents.team import Team
from reflectgym.storage.run_folder import RunFolder
from reflectgym.trainers.autoact import differentiation
from tests.cli.commands import command, refusal
from tests.envs.suite_data import write_scienceqa
from tests.helpers import QUESTIONS, answer, call, hotpot_rows
from tests.models import save_random_model
from tests.retrievers.tiny import FILLERS, save_tiny_encoder
from tests.scripted_models import chat_server, write_part

SPANS = [
    "1871",
    "1954",
    "1961",
    "14",
    "Kettle Bay",
    "Upper Fenn",
    "Tobias Quill",
    "Tern Island",
    "Grey Sound",
]
ROLES = ["plan", "tool", "reflect"]


def meta_agent(request):
    """It asks for the double of a number, and gets that wrong for multiples of 3."""
    last, whole = request["messages"][-1]["content"], "\n".join(m["content"] for m in request["messages"])
    if "Write a new question" in last:
        number = request["seed"] % 1000
        options = f"\nCaption: A sum.\nOptions: (A) {2 * number} (B) none" * ("Options:" in whole)
        return f"Question: What is twice {number}?{options}\nAnswer: {2 * number}"
    if "Passages:" in last:
        title, *_, word = re.findall(r"\w+", last)[1:]
        known = " ".join(random.Random(request["seed"]).choices(FILLERS, k=6))  # to the tiny encoder
        return f"Question: What ends {title}, {known}?\nAnswer: {word}"
    if re.match(r"\[.+?\] ", last):
        return write_part(last)
    if "Answer the task from the results" in whole:
        return f"Answer: {random.Random(request['seed']).choice(SPANS)}"
    if "Which one of the tools" in last:
        return "calculator, search and retrieve"
    if "You check the answer" in whole:
        return "Review: So it is.\nVerdict: right"
    if "Task: " in last:
        return call("search", query="Tern Island")
    if asked := re.findall(r"twice (\d+)", whole):
        return answer(str(2 * int(asked[-1])) if int(asked[-1]) % 3 else "no idea")
    return answer(next((expected for question, expected, *_ in QUESTIONS if question in whole), "no idea"))


@pytest.fixture(scope="module")
def server():
    with chat_server(meta_agent) as served:
        yield served


@pytest.fixture(scope="module")
def small(tmp_path_factory, server):
    model = save_random_model(tmp_path_factory.mktemp("granite-4.0-350m"))  # for the small budget
    return [
        *(
            f"model={model}",
            "profile=cpu",
            "policy.max_action_tokens=4",
            "policy.draft_tokens=0",
            "env.max_steps=2",
        ),
        *(f"endpoint.url={server[0]}", "endpoint.model=scripted", "algo.questions=6", "algo.epochs=1"),
    ]


@pytest.fixture(scope="module")
def settings(small, hotpot_data):
    return [
        *small,
        "env=hotpotqa",
        f"env.data={hotpot_data}",
        "algo.meta_agent=endpoint",
        "algo.grounded=false",
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory, settings):
    out = tmp_path_factory.mktemp("tables") / "autoact"
    command("train", out, "algo=autoact", *settings)
    return out


@pytest.fixture
def vary(run, settings, tmp_path):
    return lambda *changes: command(
        "train", tmp_path / "new", "algo=autoact", *settings, f"algo.stages_from={run}", *changes
    )


def results_of(run):
    return json.loads((run / "results.json").read_text())


def same_adapter(first, second):
    first, second = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    return first.keys() == second.keys() and all(
        torch.equal(value, second[name]) for name, value in first.items()
    )


def test_every_stage_saves_its_output_and_its_yield(run):
    results = results_of(run)
    yields = results["yields"]
    assert list(yields) == [
        "questions",
        "tools",
        "trajectories",
        "kept",
        "reviews",
        *(f"adapter_{role}" for role in ROLES),
    ]
    questions = read_records(run / "stages/questions/questions.jsonl")
    solvable = sum(int(row["answer"]) % 3 > 0 for row in questions)
    assert 0 < solvable < len(questions) == yields["trajectories"]["attempted"] == 6
    assert yields["kept"]["kept"] == solvable
    verdicts = yields["adapter_reflect"]
    assert verdicts["verdict_right"] == verdicts["verdict_wrong"] == min(solvable, 6 - solvable)
    assert yields["adapter_plan"]["lessons"] == yields["adapter_tool"]["lessons"] == 2 * solvable
    assert results["protocol"]["team_tools"] == ["search", "retrieve", "calculator"]
    assert (results["protocol"]["training"]["worked_examples"], results["protocol"]["worked_examples"]) == (
        2,
        0,
    )
    assert results["planning_rounds"]["mean"] == 2


def test_the_paper_s_procedure_teaches_the_kept_trajectories_own_reviews(vary):
    results = vary("preset=autoact_paper")
    yields, training = results["yields"], results["protocol"]["training"]
    assert "reviews" not in yields and "verdict_wrong" not in yields["adapter_reflect"]
    assert yields["adapter_reflect"]["verdict_right"] == yields["kept"]["kept"] > 0
    assert [training[key] for key in ("kinds", "attempts", "guided_attempts")] == [["single"], 1, 0]


def test_a_run_from_before_the_departures_resumes_as_the_paper_s_procedure(run, settings, tmp_path, capsys):
    config = (old := RunFolder.open(shutil.copytree(run, tmp_path / "old"))).config()
    for name in ("kinds", "attempts", "guided_attempts", "demonstrations", "reviews"):
        del config["algo"][name]
    old.write_config(config)
    arguments = ["algo=autoact", *settings, "resume=true", "algo.kinds=[single]"]
    assert "algo.guided_attempts=0, not 4" in refusal(capsys, "train", *arguments, "out=old")
    papers = ["algo.guided_attempts=0", "algo.demonstrations=false", "algo.reviews=own"]
    assert command("train", old.path, *arguments, *papers) == results_of(run)


def test_fireact_s_row_is_not_given_autoact_s_preset(tmp_path):
    given = {"env.name": "hotpotqa", "profile": "cpu", "preset": "autoact_paper", "algo.teacher": "any"}
    jobs = {job.folder.name: job for job in table_jobs("methods", given, tmp_path)}
    assert jobs["fireact"].config().algo.name == "fireact"
    assert jobs["autoact"].config().algo.reviews == "own"


def test_the_adapters_are_plain_peft_and_differ(run):
    model = AutoPeftModelForCausalLM.from_pretrained(run / "adapter/tool")
    assert all(value.any() for name, value in model.named_parameters() if "lora_B" in name)
    assert not same_adapter(run / "adapter/plan", run / "adapter/tool")


def test_evaluating_the_run_plays_the_same_episodes(run, tmp_path, capsys):
    command("evaluate", tmp_path / "again", f"run={run}")
    assert read_episodes(tmp_path / "again/episodes.jsonl") == read_episodes(run / "episodes.jsonl")
    assert "only policy=team" in refusal(capsys, "evaluate", f"run={run}", "policy=react")


@pytest.mark.parametrize("grounded", [False, True])
def test_no_question_or_label_of_the_data_is_read(run, settings, tmp_path, server, grounded):
    if grounded:
        encoder = save_tiny_encoder(tmp_path / "encoder")
        settings = [*settings, "algo.grounded=true", f"algo.encoder={encoder}"]
        settings += ["algo.similarity=0.99999", "algo.kinds=[single,bridge]", "algo.attempts=2", "env.hits=1"]
        # The walk through the pages starts from the examples' words.
        examples = [
            {"question": f"What is {name}?", "answer": "a place"} for name in ("Salt Line", "Glass Harbour")
        ]
        (tmp_path / "brief.yaml").write_text(
            json.dumps({"name": "Places", "description": "Answer.", "examples": examples})
        )
        settings += [f"policy.brief={tmp_path / 'brief.yaml'}"]
        run = tmp_path / "seeing"
        yields = command("train", run, "algo=autoact", *settings)["yields"]
        assert yields["questions"]["kept_single"] and yields["questions"]["kept_bridge"]
        assert yields["trajectories"]["attempted"] == 2 * yields["questions"]["kept"]
        assert yields["guided"]["attempted"] == 4 * yields["questions"]["kept_bridge"]
        assert (
            yields["demonstrations"]["attempted"]
            == yields["questions"]["kept_bridge"] - yields["guided"]["solved"]
        )
        assert yields["kept"]["with_two_calls"]
        unfiltered = command(
            "train",
            tmp_path / "all",
            "algo=autoact",
            *settings,
            "algo.filter=false",
            f"algo.stages_from={run}",
        )
        assert "demonstrations" not in unfiltered["yields"]
        assert unfiltered["protocol"]["training"]["demonstrated"] is False
    rows = [
        row
        | {"question": f"Secret {n}?", "answer": "secret", "supporting_facts": [[row["context"][0][0], 0]]}
        for n, row in enumerate(hotpot_rows())
    ]
    (tmp_path / "train.json").write_text(json.dumps(rows[:5]))
    (tmp_path / "dev.json").write_text(json.dumps(rows[5:]))
    server[1].clear()
    command("train", tmp_path / "blind", "algo=autoact", *settings, f"env.data={tmp_path}")
    assert server[1] and "secret" not in json.dumps(server[1]).lower()
    assert all(same_adapter(run / "adapter" / role, tmp_path / "blind/adapter" / role) for role in ROLES)


def test_resuming_does_only_the_stages_that_are_left(run, settings, tmp_path, server, monkeypatch, capsys):
    out, arguments, trained, train_sft = (
        tmp_path / "cut",
        ["algo=autoact", *settings, "resume=true"],
        [],
        differentiation.train_sft,
    )

    def stop_once(*given, phase, **options):
        trained.append(phase)
        if trained == ["adapter_plan", "adapter_tool"]:
            raise KeyboardInterrupt
        train_sft(*given, phase=phase, **options)

    monkeypatch.setattr(differentiation, "train_sft", stop_once)
    with pytest.raises(SystemExit):
        command("train", out, *arguments)
    assert "algo.epochs=1, not 2" in refusal(capsys, "train", *arguments, f"out={out}", "algo.epochs=2")
    server[1].clear()
    assert command("train", out, *arguments)["yields"] == results_of(run)["yields"]
    assert (trained[2:], server[1]) == (["adapter_tool", "adapter_reflect"], [])
    assert all(same_adapter(run / "adapter" / role, out / "adapter" / role) for role in ROLES)


@pytest.mark.parametrize(
    ("broken", "stage", "remedy"),
    [
        ("Write a new", "questions", "malformed 30"),
        ("Which one of the tools", "tools", "algo.tools="),
        ("Task: ", "kept", "step limit 6"),
    ],
)
def test_a_stage_that_yields_nothing_stops_the_run(settings, tmp_path, capsys, broken, stage, remedy):
    with chat_server(lambda request: "Pardon?" if broken in json.dumps(request) else meta_agent(request)) as (
        url,
        _,
    ):
        message = refusal(
            capsys,
            "train",
            "algo=autoact",
            *settings,
            f"endpoint.url={url}",
            "wandb.mode=disabled",
            "out=out",
        )
    assert f"Stage {stage} yielded nothing" in message and remedy in message
    assert not (tmp_path / "out/adapter").exists()


def test_the_number_of_trajectories_and_no_reflect_agent(vary, tmp_path):
    yields = vary("algo.trajectories=1", "env.reflection=off")["yields"]
    assert (yields["kept"]["kept"], yields["adapter_plan"]["lessons"]) == (1, 2)
    assert Team.read(tmp_path / "new/adapter").adapters == ["plan", "tool"]


def test_the_team_itself_makes_the_next_rounds_trajectories(vary, tmp_path, server):
    server[1].clear()
    yields = vary("algo.rounds=2", "algo.filter=false")["yields"]
    assert all("Write a new" in json.dumps(request) for request in server[1])
    first, second = (
        read_episodes(tmp_path / f"new/stages/trajectories{n}/episodes.jsonl") for n in ("", "_round_2")
    )
    assert not {e.task.question for e in first} & {e.task.question for e in second}
    assert len(second) == yields["kept_round_2"]["kept"] == 6
    assert same_adapter(tmp_path / "new/adapter/plan", tmp_path / "new/stages/adapter_plan_round_2")


def test_rl_goes_on_from_the_adapters_on_self_made_questions(vary, run, settings, tmp_path):
    reward = "rewards.length.function=tests.helpers:length_reward"
    results = vary("train.steps=1", "train.tasks_per_step=1", "algo.beta=0.1", reward)
    assert list(results["stages"]) == ["fine_tuned", "rl"]
    # This model never names an action, so the planner alone writes.
    assert [same_adapter(run / "adapter" / r, tmp_path / "new/adapter" / r) for r in ROLES] == [
        False,
        True,
        True,
    ]
    assert {row["id"].partition("-")[0] for row in read_records(tmp_path / "new/trained_tasks.jsonl")} == {
        "made",
        "example",
    }
    other = ["train.steps=1", "train.tasks_per_step=1", "algo.beta=0.1", reward, "rewards.length.weight=0"]
    command(
        "train", tmp_path / "other", "algo=autoact", *settings, f"algo.stages_from={tmp_path / 'new'}", *other
    )
    assert not same_adapter(tmp_path / "new/adapter/plan", tmp_path / "other/adapter/plan")
    command("evaluate", tmp_path / "before", f"run={tmp_path / 'new'}", "eval.checkpoint=fine_tuned")
    assert (tmp_path / "before/episodes.jsonl").read_text() == (
        tmp_path / "new/episodes_fine_tuned.jsonl"
    ).read_text()


def test_scienceqa_poses_options_and_captions(small, tmp_path):
    data = write_scienceqa(tmp_path / "data")
    arguments = ["env=scienceqa", f"env.data={data}", "algo.meta_agent=endpoint", "algo.grounded=false"]
    command("train", tmp_path / "out", "algo=autoact", *small, *arguments)
    task = read_episodes(tmp_path / "out/stages/kept/episodes.jsonl")[0].task
    assert (
        task.answers == ("A",)
        and "It comes with a picture." in task.question
        and "Caption" not in task.question
    )


def test_the_users_own_task_shows_two_train_rows_and_its_description(small, tmp_path, server):
    rows = "".join(f"Row {n}?,value{n},{'test' if n == 5 else 'train'}\n" for n in range(6))
    (tmp_path / "tasks.csv").write_text(f"question,answer,split\n{rows}")
    server[1].clear()
    arguments = ["env=custom", "env.data=tasks.csv", "env.tools=calculator", "algo.meta_agent=endpoint"]
    results = command(
        "train",
        tmp_path / "out",
        "algo=autoact",
        *small,
        *arguments,
        "algo.description=Sums!",
        "algo.filter=false",
    )
    assert len(set(re.findall(r"value\d", json.dumps(server[1])))) == 2 and "Sums!" in json.dumps(
        server[1][0]
    )
    assert results["protocol"]["training"]["grounded"] is False


@pytest.mark.slow
def test_the_table_of_ablations_makes_no_data_again(run, settings, tmp_path, server):
    shutil.copytree(run, tmp_path / "t/autoact")
    server[1].clear()
    main(["table", "ablations", *settings, "out=t", "wandb.mode=disabled"])
    rows = re.findall(r"(?m)^\| (\w+)", (tmp_path / "t/ablations.md").read_text())
    assert rows[1:] == [
        "autoact",
        "no_reflect",
        "one_adapter",
        "adapter_per_tool",
        "no_fine_tuning",
        "no_filtering",
    ]
    results = {row: results_of(tmp_path / "t" / row) for row in rows[1:]}
    assert not server[1] and results["no_reflect"]["protocol"]["reflection"] == "off"
    assert results["no_filtering"]["yields"]["kept"]["kept"] == 6
    assert results["adapter_per_tool"]["yields"]["adapter_tool_retrieve"]["lessons"] == 0
    assert list(results["no_fine_tuning"]["yields"]) == ["tools"]
    whole = sum(results["autoact"]["yields"][f"adapter_{role}"]["lessons"] for role in ROLES)
    assert results["one_adapter"]["yields"]["adapter_default"]["lessons"] == whole
    for row in ("one_adapter", "adapter_per_tool", "no_fine_tuning"):
        command("evaluate", tmp_path / row, f"run=t/{row}")
        assert (tmp_path / row / "episodes.jsonl").read_text() == (
            tmp_path / "t" / row / "episodes.jsonl"
        ).read_text()


@pytest.mark.slow
def test_the_table_of_methods_and_blind_pairs(run, settings, tmp_path, capsys):
    shutil.copytree(run, tmp_path / "t/autoact")
    main(["table", "methods", *settings, "algo.teacher=endpoint", "out=t", "wandb.mode=disabled"])
    table = (tmp_path / "t/methods.md").read_text()
    assert table.startswith("| Method | easy (2) | hard (1) | All (3) |")
    rows = ["cot", "react", "reflexion*", "rewoo", "chameleon", "bolaa", "fireact", "autoact"]
    assert re.findall(r"(?m)^\| ([a-z*]+)", table) == rows
    fireact = results_of(tmp_path / "t/fireact")
    assert fireact["yields"]["adapter_react"]["lessons"] == 2 * fireact["yields"]["kept"]["kept"] > 0
    assert (fireact["protocol"]["worked_examples"], fireact["protocol"]["training"]["teacher"]) == (
        0,
        "scripted",
    )
    assert command("evaluate", tmp_path / "again", "run=t/fireact")["metrics"] == fireact["metrics"]
    assert "env.max_steps=2, not 3" in refusal(
        capsys, "table", "methods", *settings, "out=t", "env.max_steps=3"
    )

    main(["pairs", "t/cot", "t/autoact", "out=p", "limit=2"])
    with (tmp_path / "p/pairs.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *pairs = csv.reader(file)
    key = json.loads((tmp_path / "p/key.json").read_text())
    assert (len(header), sorted(row["A"] for row in key)) == (8, ["t/autoact", "t/cot"])
    for (_, first, second, *_), row in zip(pairs, key, strict=True):
        assert first.startswith("Task: ") and "autoact" not in first + second
        assert "Action: answer" in (first if row["A"] == "t/cot" else second)
    assert "already holds pairs" in refusal(capsys, "pairs", "t/cot", "t/autoact", "out=p")


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (["env.corpus=own"], "would have no paragraphs"),
        (["env.reflection=step"], "env.reflection=final or off"),
        (["algo.tools=serch"], "Did you mean search?"),
        (["algo.grounded=true", "algo.search_tool=web"], "algo.grounded=false"),
        (["algo.kinds=[bridges]"], "Did you mean bridge?"),
        (["algo.kinds=[bridge]"], "algo.grounded=true"),
        (["algo.grounded=true", "algo.reviews=own"], "have no reviews"),
        (["algo.grounded=true", "algo.tools=[retrieve,lookup]"], "Add it to algo.tools"),
        (["algo.fine_tune=false", "train.steps=1"], "leaves no adapters"),
        (["train.learning_rate=0.1"], "algo.learning_rate="),
        (["warmup.epochs=2"], "algo.epochs="),
        (["policy.brief=nowhere.yaml"], "does not exist"),
    ],
)
def test_bad_settings_leave_no_run(settings, tmp_path, capsys, changes, said):
    assert said in refusal(capsys, "train", "algo=autoact", *settings, *changes, "out=out")
    assert not (tmp_path / "out").exists()


def test_an_example_that_is_a_task_of_the_exam_is_refused(settings, hotpot_data, tmp_path, capsys):
    example = {"question": QUESTIONS[0][0], "answer": QUESTIONS[0][1]}
    (tmp_path / "brief.yaml").write_text(json.dumps({"name": "N", "description": "D", "examples": [example]}))
    evaluate = [
        "evaluate",
        settings[0],
        "profile=cpu",
        "env=hotpotqa",
        f"env.data={hotpot_data}",
        "policy=cot",
    ]
    for arguments in (evaluate, ["train", "algo=autoact", *settings]):
        assert "1 of the 3 tasks" in refusal(capsys, *arguments, "policy.brief=brief.yaml")


def test_a_table_splits_one_file_alike_in_every_row(small, tmp_path):
    (tmp_path / "tasks.csv").write_text("question,answer\n" + "".join(f"Row {n}?,{n}\n" for n in range(10)))
    shutil.copytree(small[0].removeprefix("model="), tmp_path / "model")
    task = ["env=custom", "env.data=tasks.csv", "env.tools=calculator", "algo.meta_agent=endpoint"]
    arguments = [*small, *task, "model=model", "algo.filter=false", "out=t", "wandb.mode=disabled"]
    main(["table", "methods", *arguments, "rows=cot,autoact"])
    main(["table", "ablations", *arguments, "rows=no_reflect"])
    table = (tmp_path / "t/methods.md").read_text()
    assert "All (1)" in table and "- cot: 0 worked examples" in table and "questions by scripted" in table
