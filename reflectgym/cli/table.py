"""`reflectgym table`: the AutoAct paper's table of methods, or of ablations. Run again, it goes on."""

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path

from reflectgym.cli import evaluate, train
from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation.compare.method_table import method_table
from reflectgym.evaluation.stored import current_results
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.io.outputs import check_outputs, opens_with, write_outputs
from reflectgym.policies.settings import BASELINES, ENDPOINT
from reflectgym.progress import note, warn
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
_HELPERS = ("algo.teacher", "algo.meta_agent")
# AutoAct's presets set these, and the baselines must have the same.
_BUDGET = (
    "model",
    "profile",
    "eval.limit",
    "env.result_chars",
    "policy.max_action_tokens",
    "policy.batch_size",
)


def run(arguments: Sequence[str]) -> None:
    kind, *settings = arguments or [""]
    given = parse_arguments(settings)
    if kind not in TABLES or "out" not in given:
        raise InputError("Write: reflectgym table methods|ablations env=NAME out=DIR [model=NAME] [rows=a,b]")
    if fixed := given.keys() & {"algo.name", "policy.name", "env.reflection", "run", "name"}:
        raise InputError(
            f"Each row sets its own {min(fixed).removesuffix('.name')}. Choose rows with rows=a,b."
        )
    out = Path(given.pop("out")).expanduser()
    rows = _rows(kind, given)
    whole = load_config({**given, "algo.name": "autoact"})
    given |= {key: str(reduce(getattr, key.split("."), whole)) for key in _BUDGET}
    if hasattr(whole.env, "hold_out"):
        given["env.hold_out"] = "true"  # as in training, so that one file is split alike in every row
    if any(key.startswith("endpoint.") for key in given) and ENDPOINT not in map(given.get, _HELPERS):
        raise InputError("The rows share one local model. A server can be algo.teacher=endpoint.")
    check_outputs(out, [f"{kind}.md"], _is_a_table)
    results = {}
    for row in rows:
        note(f"Row {row}")
        _make_row(kind, row, given, out)
        results[row] = current_results(RunFolder.open(out / row))
    if (
        NO_REFLECT in rows
        and results[NO_REFLECT]["protocol"]["training"] != results[WHOLE]["protocol"]["training"]
    ):
        raise InputError(f"{out / NO_REFLECT} is of an earlier {WHOLE} run. Delete it, and run this again.")
    table = method_table(results)
    write_outputs(out, {f"{kind}.md": table}, _is_a_table)
    print(f"\n{table}\nTable: {out / f'{kind}.md'}")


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


def _make_row(kind: str, row: str, given: Mapping[str, str], out: Path) -> None:
    place = {"out": str(out / row), "resume": "true"}
    # Among the methods the teacher is FireAct's alone: AutoAct's point is to need none.
    own = _without(given, ("algo.teacher",)) if kind == "methods" else dict(given)
    if row in BASELINES:
        unread = (*_TRAINING, "endpoint.", *(() if row == "reflexion" else ("policy.trials",)))
        evaluate.run(_words({**_without(given, unread), "policy": row, **place}))
    elif row == NO_REFLECT:
        logging = {key: value for key, value in given.items() if key.startswith("wandb.")}
        evaluate.run(_words({"run": str(out / WHOLE), "env.reflection": "off", **logging, **place}))
    elif row == "fireact":
        shared = {f"algo.{name}" for name in vars(FireActSettings(teacher="any"))} - {"algo.stages_from"}
        kept = {k: v for k, v in given.items() if k in shared or not k.startswith(("algo.", "train."))}
        _train({**_without(kept, ("policy.examples",)), "algo": "fireact", **place})
    else:
        changes = {**ABLATIONS[row], "algo.stages_from": str(out / WHOLE)} if row in ABLATIONS else {}
        if "train.steps" in changes:
            own = _without(own, ("train.", "algo.epsilon", "algo.beta"))
        _train({**own, "algo": "autoact", **changes, **place})


def _train(settings: Mapping[str, str]) -> None:
    served = ENDPOINT in map(settings.get, _HELPERS)
    train.run(_words(_without(settings, ("policy.trials", *(() if served else ("endpoint.",))))))


def _without(given: Mapping[str, str], starts: tuple[str, ...]) -> dict[str, str]:
    return {key: value for key, value in given.items() if not key.startswith(starts)}


def _words(settings: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]
