"""The AutoAct paper's tables of methods and of ablations: a job for each row, and the finished table."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path

from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation.compare.method_table import method_table
from reflectgym.evaluation.stored import current_results
from reflectgym.experiment.layers import load_config, preset_settings
from reflectgym.experiment.sweeps.jobs import Job
from reflectgym.io.outputs import check_outputs, opens_with, write_outputs
from reflectgym.policies.settings import BASELINES, ENDPOINT
from reflectgym.progress import warn
from reflectgym.storage.run_folder import RunFolder
from reflectgym.trainers.autoact.settings import FireActSettings

WHOLE, NO_REFLECT = "autoact", "no_reflect"
ABLATIONS = {
    "one_adapter": {"algo.division": "single"},
    "adapter_per_tool": {"algo.division": "tools"},
    "no_fine_tuning": {"algo.fine_tune": "false", "train.steps": "0", "algo.rounds": "1"},
    "no_filtering": {"algo.filter": "false"},
}
TABLES = {"methods": (*BASELINES, "fireact", WHOLE), "ablations": (WHOLE, NO_REFLECT, *ABLATIONS)}
_TRAINING = ("algo.", "lora.", "train.", "eval.untrained")
_OTHER_MODELS = ("algo.teacher", "algo.meta_agent")
# AutoAct's presets set these, and the baselines must have the same.
_BUDGET = (
    "model",
    "profile",
    "eval.limit",
    "env.result_chars",
    "policy.max_action_tokens",
    "policy.batch_size",
)


def table_jobs(kind: str, given: Mapping[str, str], out: Path) -> list[Job]:
    """A job for each row of a table, in the order in which they must run.

    Args:
        kind: `methods` or `ablations`.
        given: The user's settings. Each goes to the rows that read it, and `rows` chooses the rows.
        out: The folder of the table, in which each row gets a folder.
    """
    if fixed := given.keys() & {"algo.name", "policy.name", "env.reflection", "run", "name"}:
        raise InputError(
            f"Each row sets its own {min(fixed).removesuffix('.name')}. Choose rows with rows=a,b."
        )
    given = {key: value for key, value in given.items() if key != "resume"}  # A table always resumes.
    rows = _rows(kind, given)
    whole = load_config({**given, "algo.name": "autoact"})
    given |= {key: str(reduce(getattr, key.split("."), whole)) for key in _BUDGET}
    if hasattr(whole.env, "hold_out"):
        given["env.hold_out"] = "true"  # Training sets this, and every row must split a single file alike.
    if any(key.startswith("endpoint.") for key in given) and ENDPOINT not in map(given.get, _OTHER_MODELS):
        raise InputError("The rows share one local model. A server can be algo.teacher=endpoint.")
    check_outputs(out, [f"{kind}.md"], _is_a_table)
    return [_job(kind, row, given, out) for row in rows]


def write_table(runs: Sequence[RunFolder], path: Path) -> str:
    """Write the Markdown table of the rows' finished runs, and return its text."""
    results = {run.path.name: current_results(run) for run in runs}
    if NO_REFLECT in results and (
        results[NO_REFLECT]["protocol"]["training"] != results[WHOLE]["protocol"]["training"]
    ):
        raise InputError(
            f"{path.parent / NO_REFLECT} is of an earlier {WHOLE} run. Delete it, and run this again."
        )
    table = method_table(results)
    write_outputs(path.parent, {path.name: table}, _is_a_table)
    return table


def _is_a_table(path: Path) -> bool:
    return (
        opens_with(path, "| Method | ") and b" at the first attempt. Brackets are 95% " in path.read_bytes()
    )


def _rows(kind: str, given: dict[str, str]) -> list[str]:
    chosen = [row.strip() for row in given.pop("rows", "").strip("[]").split(",") if row.strip()]
    for row in chosen:
        check_choice("rows", row, TABLES[kind])
    rows = [row for row in TABLES[kind] if row in chosen or not chosen or (kind, row) == ("ablations", WHOLE)]
    if "fireact" in rows and "algo.teacher" not in given:
        if chosen:
            raise InputError("The row fireact needs a stronger model. Set algo.teacher=.")
        warn("FireAct is left out, because it needs a stronger model. Set algo.teacher= to have it.")
        rows.remove("fireact")
    return rows


def _job(kind: str, row: str, given: Mapping[str, str], out: Path) -> Job:
    if row in BASELINES:
        unread = (*_TRAINING, "endpoint.", *(() if row == "reflexion" else ("policy.trials",)))
        return Job("evaluate", {**_without(given, unread), "policy.name": row}, out / row)
    if row == NO_REFLECT:
        logging = {key: value for key, value in given.items() if key.startswith("wandb.")}
        return Job("evaluate", {"run": str(out / WHOLE), "env.reflection": "off", **logging}, out / row)
    if row == "fireact":
        shared = {f"algo.{name}" for name in vars(FireActSettings(teacher="any"))} - {"algo.stages_from"}
        kept = {k: v for k, v in given.items() if k in shared or not k.startswith(("algo.", "train."))}
        if "preset" in kept and preset_settings(kept["preset"]).get("algo.name") == WHOLE:
            del kept["preset"]
        return _training({**_without(kept, ("policy.examples",)), "algo.name": "fireact"}, out / row)
    # Among the methods only FireAct gets the teacher, because AutoAct's point is to need none.
    own = _without(given, ("algo.teacher",)) if kind == "methods" else dict(given)
    changes = {**ABLATIONS[row], "algo.stages_from": str(out / WHOLE)} if row in ABLATIONS else {}
    if "train.steps" in changes:
        own = _without(own, ("train.", "algo.epsilon", "algo.beta"))
    return _training({**own, "algo.name": "autoact", **changes}, out / row)


def _training(settings: Mapping[str, str], folder: Path) -> Job:
    served = ENDPOINT in map(settings.get, _OTHER_MODELS)
    return Job("train", _without(settings, ("policy.trials", *(() if served else ("endpoint.",)))), folder)


def _without(given: Mapping[str, str], starts: tuple[str, ...]) -> dict[str, str]:
    return {key: value for key, value in given.items() if not key.startswith(starts)}
