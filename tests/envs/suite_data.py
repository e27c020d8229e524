"""Small data sets of our own, written in the public layouts."""

import csv
import json

NAMES = ["Ada", "Bram", "Cleo", "Dov", "Edda", "Finn", "Gus", "Hana", "Ivo", "Juno", "Kip", "Lio"]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_csv(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def musique_row(name):
    pages = [
        (f"{name} Marsh", f"{name} Marsh is a painter who was born in {name}ford."),
        (f"{name}ford", f"{name}ford lies on the river {name}water."),
        (f"{name}ford", f"{name}ford is also a breed of goose."),
    ]
    return {
        "id": f"2hop__{name}",
        "question": f"Which river runs by the birthplace of {name} Marsh?",
        "paragraphs": [{"idx": i, "title": t, "paragraph_text": text} for i, (t, text) in enumerate(pages)],
        "question_decomposition": [{"paragraph_support_idx": 0}, {"paragraph_support_idx": 1}],
        "answer": f"{name}water",
        "answer_aliases": [f"River {name}water"],
        "answerable": True,
    }


def write_musique(folder):
    write_lines(folder / "musique_ans_v1.0_train.jsonl", map(musique_row, NAMES[:9]))
    write_lines(folder / "musique_ans_v1.0_dev.jsonl", map(musique_row, NAMES[9:]))
    return folder


def gsm8k_row(n):
    return {
        "question": f"Ada picks {2 * n} plums, and Bram picks half as many. How many do they pick?",
        "answer": f"Bram picks {2 * n}/2 = <<{2 * n}/2={n}>>{n} plums.\n"
        f"Together that is {2 * n}+{n} = <<{2 * n}+{n}={3 * n}>>{3 * n}.\n#### {3 * n}",
    }


def write_gsm8k(folder):
    write_lines(folder / "train.jsonl", map(gsm8k_row, range(10, 22)))
    write_lines(folder / "test.jsonl", map(gsm8k_row, range(24, 27)))
    return folder


def science_problem(name, split, **changes):
    return {
        "question": f"Which of {name}'s things does a magnet attract?",
        "choices": ["an iron nail", "a cork"],
        "answer": 0,
        "hint": "",
        "image": None,
        "grade": "grade3",
        "subject": "natural science",
        "skill": "Predict what magnets do",
        "lecture": "A magnet will attract iron and steel.",
        "solution": "SOLUTION: the nail is iron.",
        "split": split,
    } | changes


def write_scienceqa(folder, **more):
    splits = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    problems = {str(n): science_problem(name, splits[n]) for n, name in enumerate(NAMES)}
    for pid in ("0", "1", "10"):
        problems[pid] |= {"image": "image.png", "grade": "grade5", "hint": "Look at the tray."}
    problems["11"] |= {"lecture": "HELD OUT: a compass needle is a magnet.", "grade": "grade12"}
    problems |= more
    pictured = [pid for pid, problem in problems.items() if problem["image"]]
    write_json(folder / "problems.json", problems)
    write_json(folder / "captions.json", {"captions": {pid: f"A tray, {pid[-1]}." for pid in pictured}})
    write_json(folder / "ocrs.json", {"texts": dict.fromkeys(pictured, "[([[0, 0], [9, 9]], 'Fe', 0.9)]")})
    autoact = {
        "Question": "Which is a metal?\nContext: Think of a forge.\nOptions: (A) wool (B) tin",
        "choices": ["wool", "tin"],
        "caption": "An anvil.",
        "orc": "[]",
        "Answer": "B",
        "metadata": {"has_image": True, "grade": 8, "subject": "natural science", "skill": "Name metals"},
        "pid": "900",
    }
    write_json(folder / "autoact_360" / "format_scienceqa_grade5-8.json", [autoact])
    return folder


def bfcl_function(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "dict", "properties": properties, "required": list(types)[:1]}
    return {"name": name, "description": description, "parameters": parameters}


def write_bfcl(folder):
    tide = bfcl_function("sea.tide", "Give the tide in a port.", port="string", hour="integer")
    other_tide = bfcl_function("sea.tide", "Give the tide in a port by its code.", code="integer")
    spare = [bfcl_function(f"ring_{name}", f"Telephone {name}.", minutes="float") for name in NAMES]

    def tide_in(name):
        return {"sea.tide": {"port": [f"Port {name}"], "hour": ["", 12]}}

    categories = {
        "simple_python": [(f"What is the tide in Port {name}?", [tide], [tide_in(name)]) for name in NAMES],
        "multiple": [("What is the tide in port 7?", [*spare, other_tide], [{"sea.tide": {"code": [7]}}])],
        "parallel": [("Give the tide in Port Ada and Port Kip.", [tide], [tide_in("Ada"), tide_in("Kip")])],
        "irrelevance": [(f"Write a poem for {name}.", [tide], None) for name in NAMES[:4]],
    }
    for category, tasks in categories.items():
        rows = [
            {
                "id": f"{category}_{n}",
                "question": [[{"role": "user", "content": text}]],
                "function": functions,
            }
            for n, (text, functions, _) in enumerate(tasks)
        ]
        write_lines(folder / f"BFCL_v4_{category}.json", rows)
        if category != "irrelevance":
            labels = [{"id": f"{category}_{n}", "ground_truth": task[2]} for n, task in enumerate(tasks)]
            write_lines(folder / "possible_answer" / f"BFCL_v4_{category}.json", labels)
    return folder


def write_workbench(folder):
    ada, bram = "ada.marsh@example.com", "bram.reed@example.com"
    emails = [
        ("00000001", "inbox", ada, "Budget", "2023-11-01 09:00:00", "See the plan."),
        ("00000002", "inbox", ada, "Lunch", "2023-11-20 09:00:00", "Soup?"),
    ]
    events = [
        ("00000001", "Review", ada, "2023-11-02 10:00:00", "30"),
        ("00000007", "Review", bram, "2023-12-04 10:00:00", "60"),
    ]
    visits = [
        ("2023-11-01", "0001", "10", "direct", "True"),
        ("2023-11-01", "0002", "5", "referral", "False"),
        ("2023-11-02", "0001", "4", "direct", "False"),
    ]
    write_csv(
        folder / "emails.csv", "email_id inbox/outbox sender/recipient subject sent_datetime body", emails
    )
    write_csv(
        folder / "calendar_events.csv", "event_id event_name participant_email event_start duration", events
    )
    write_csv(
        folder / "project_tasks.csv",
        "task_id task_name assigned_to_email list_name due_date board",
        [("00000003", "Fix login", bram, "Backlog", "2023-12-01", "Back end")],
    )
    write_csv(
        folder / "customer_relationship_manager_data.csv",
        "customer_id assigned_to_email customer_name customer_email customer_phone last_contact_date "
        "product_interest status follow_up_by notes",
        [("00000004", ada, "Cleo Vane", "cleo@example.org", "", "2023-11-05", "Software", "Lead", "", "")],
    )
    write_csv(
        folder / "analytics_data.csv",
        "date_of_visit visitor_id session_duration_seconds traffic_source user_engaged",
        visits,
    )
    (folder / "email_addresses.csv").write_text(f"{ada}\n{bram}\n")
    crm = 'customer_relationship_manager.update_customer.func(customer_id="00000004", field="status", '
    move = 'project_management.update_task.func(task_id="00000003", field="list_name", new_value="Completed")'
    forward = 'email.forward_email.func(email_id="00000002", recipient="{}")'
    tasks = [
        ("Delete my last email from ada", ['email.delete_email.func(email_id="00000002")']),
        ("Forward the email about Lunch to ada and bram", [forward.format(ada), forward.format(bram)]),
        ("Reply 'Yes' to the email about Lunch", ['email.reply_email.func(email_id="00000002", body="Yes")']),
        ("Cancel my next meeting with bram", ['calendar.delete_event.func(event_id="00000007")']),
        ("Move bram's tasks to completed", [move]),
        ("Mark Cleo Vane as won", [crm + 'new_value="Won")']),
        ("Mark Cleo Vane as a lead", [crm + 'new_value="Lead")']),
        ("If ada has overdue tasks, tell her", []),
    ]
    rows = [
        (f"{text}{ending}", repr(calls), f"{text} {{ending}}")
        for text, calls in tasks
        for ending in (".", ", please.")
    ]
    write_csv(
        folder / "queries_and_answers" / "email_queries_and_answers.csv", "query answer base_template", rows
    )
    return folder


def write_custom(folder):
    """The tasks' file and the tools' file."""
    rows = [
        (
            f"What is the badge of {name}?",
            f"{len(name):03d}",
            "train" if n < 9 else "test",
            json.dumps([{"name": "badge", "arguments": {"name": name}}]),
        )
        for n, name in enumerate(NAMES)
    ]
    tasks = write_csv(folder / "tasks.csv", "question answer split calls", rows)
    tools = folder / "badges.py"
    tools.write_text('def badge(name: str) -> str:\n    """Give a badge."""\n    return f"{len(name):03d}"\n')
    return tasks, tools


def conversation_row(name):
    def about(other):
        return {"answer": f"{len(other):03d}", "calls": [{"name": "badge", "arguments": {"name": other}}]}

    later = [
        {"question": "And my friend's?", "calls": []},
        {"question": f"I mean {name}bert.", **about(f"{name}bert")},
    ]
    return {"question": f"What is the badge of {name}?", **about(name), "follow_ups": later}


def write_conversations(folder):
    """Tasks for the tools of `write_custom`."""
    return write_lines(folder / "conversations.jsonl", map(conversation_row, NAMES[:4]))
