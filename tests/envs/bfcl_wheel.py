"""A small wheel of our own, in the layout of BFCL's: two backends, and scenarios in the four categories."""

import hashlib
import json
import zipfile

from reflectgym.envs.bfcl_multi_turn import wheel
from tests.envs.suite_data import NAMES, bfcl_function

OFFICIAL_SHA256 = wheel.SHA256
DESK = f"""
from {wheel.BACKENDS}.long_context import ARCHIVE

class TicketAPI:
    def _load_scenario(self, scenario, long_context=False):
        self.tickets = scenario.get("tickets", {{}}) | (ARCHIVE if long_context else {{}})

    def open_ticket(self, title):
        self.tickets[title] = {{"owner": None}}

    def assign(self, title, owner):
        if title not in self.tickets:
            return {{"error": "No such ticket."}}
        self.tickets[title]["owner"] = owner
        return {{"assigned": title}}

    def owner_of(self, title):
        return {{"owner": self.tickets[title]["owner"]}}

    def count(self):
        return {{"count": len(self.tickets)}}
"""
SUMS = """
import mpmath

class MathAPI:
    def power(self, base, exponent):
        return {"result": base**exponent}

    def third(self, precision):
        mpmath.mp.dps = precision
        return {"result": mpmath.mpf(1) / 3}

    def work_out(self, text):
        return eval(text)
"""
DOCUMENTS = {
    "ticket_api": [
        bfcl_function("open_ticket", "Open a ticket.", title="string"),
        bfcl_function("assign", "Give a ticket to someone.", title="string", owner="string"),
        bfcl_function("owner_of", "Say who has a ticket.", title="string"),
        bfcl_function("count", "Count the tickets."),
    ],
    "math_api": [
        bfcl_function("power", "Raise a number to a power.", base="float", exponent="float"),
        bfcl_function("third", "Give a third.", precision="integer"),
        bfcl_function("work_out", "Work out a sum.", text="string"),
    ],
}
for function in (function for functions in DOCUMENTS.values() for function in functions):
    function["parameters"]["required"] = list(function["parameters"]["properties"])


def scenario(category, number):
    name = NAMES[number]
    calls = ["open_ticket('Leak')", f"assign(title='Leak', owner='{name}')"]
    turns = [
        (f"I am {name}. How many tickets are there?", ["count()"]),
        (f"Open the ticket Leak, and give it to {name}.", calls),
        ("Count them again.", ["count()"]),
    ]
    row = {"id": f"multi_turn_{category}_{number}", "involved_classes": ["TicketAPI"]}
    row["involved_classes"] += ["MathAPI"] * (number == 0)
    row["initial_config"] = {"TicketAPI": {"tickets": {"Door": {"owner": "Zed"}}}}
    if category == "miss_func":
        turns[1:2] = [(turns[1][0], []), (None, calls)]
        row["missed_function"] = {"2": ["assign"]}
    if category == "miss_param":
        turns[1:2] = [("Open the ticket Leak, and give it away.", []), (f"To {name}.", calls)]
    row["question"] = [[{"role": "user", "content": text}] if text else [] for text, _ in turns]
    return row, {"id": row["id"], "ground_truth": [gold for _, gold in turns]}


def write_wheel(folder):
    """The environment trusts one hash, so this also makes it trust the fixture's."""
    code = wheel.BACKENDS.replace(".", "/")
    files = {
        f"{code}/ticket_api.py": DESK,
        f"{code}/math_api.py": SUMS,
        f"{code}/long_context.py": "ARCHIVE = {f'Old {n}': {'owner': 'Yan'} for n in range(3)}",
    }
    data = {f"multi_turn_func_doc/{name}": functions for name, functions in DOCUMENTS.items()}
    for category in ("base", "miss_func", "miss_param", "long_context"):
        name = f"BFCL_v4_multi_turn_{category}"
        data[name], data[f"possible_answer/{name}"] = zip(
            *(scenario(category, n) for n in range(len(NAMES))), strict=True
        )
    files |= {f"bfcl_eval/data/{name}.json": "\n".join(map(json.dumps, rows)) for name, rows in data.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / wheel.FILE, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text)  # with no date, so the hash is always the same
    wheel.SHA256 = hashlib.sha256((folder / wheel.FILE).read_bytes()).hexdigest()
    return folder
