"""What a training builds on: a run, a teacher, or examples. Their trained tasks count as its own."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reflectgym.algorithms import ALGORITHMS
from reflectgym.errors import InputError
from reflectgym.evaluation.compare.groups import method_digest
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.experiment.config import Config, with_absolute_paths
from reflectgym.experiment.evaluating import source_run, training_of
from reflectgym.experiment.inputs import check_base_model
from reflectgym.experiment.keys import Given, is_null
from reflectgym.experiment.layers import DEFAULT_RATES
from reflectgym.experiment.saved import saved_settings, without
from reflectgym.experiment.staging import from_run
from reflectgym.experiment.trust import check_trust
from reflectgym.policies.settings import TINY
from reflectgym.settings import read_value
from reflectgym.storage.results import Start
from reflectgym.storage.run_folder import BEST, RunFolder
from reflectgym.trainers.sft.chats import read_chats

if TYPE_CHECKING:
    from reflectgym.policies.local import LocalPolicy

_OF_A_METHOD = ("inputs", "data_fingerprint", "rewards_version")


def starting_settings(source: RunFolder, given: Given) -> dict[str, Any]:
    """The settings that a training takes over from the run that it starts from."""
    _check_holds_a_policy(source, checkpoint := given.get("eval.checkpoint"))
    ran, wanted = source.config(), given.get("algo.name")
    if wanted and ":" not in wanted and wanted not in ALGORITHMS:
        raise InputError(f"algo={wanted} can't start from a run. Leave out run=.")
    if "model" in given and not Path(ran["model"]).is_absolute():  # a folder may have moved
        raise InputError("With run=, the model is that run's. Leave out model=.")
    saved = saved_settings(source, given)
    # A fresh LoRA may be of any shape, and one that goes on keeps its own.
    had_lora = ran["lora"].get("enabled", True)
    has_lora = read_value(bool, given.get("lora.enabled", had_lora), "lora.enabled")
    if (
        had_lora
        and has_lora
        and (key := min((k for k in given if k.startswith("lora.") and k != "lora.enabled"), default=""))
    ):
        raise InputError(f"The run's adapter goes on as it is. Leave out {key}=.")
    if has_lora != had_lora:
        saved = without(saved, [*DEFAULT_RATES, "policy.dtype"])
    if has_lora and not had_lora and saved["model"] != TINY:
        saved["model"] = str(source.weights(None if is_null(checkpoint) else checkpoint).resolve())
    if ran["algo"]["name"] == "sft":
        saved = without(saved, ["train.steps"])
    elif with_absolute_paths(wanted) in (None, ran["algo"]["name"]):
        saved["algo"] = from_run(ran["algo"], source)
        unasked = without({"algo": saved["algo"]}, list(given))
        check_trust(source, unasked, read_value(bool, given.get("trust", False), "trust"))
    # These made the policy, and are not done again.
    done = ["name", "warmup.episodes", "warmup.data", "correction.episodes"]
    return without(saved, [*done, "eval.allow_trained"])


def start_record(source: RunFolder, checkpoint: str | None) -> Start:
    """What a run's results say of the run that it started from."""
    ran, training = source.config(), training_of(source)
    lineage: dict[str, Any] = {f"trained.{key}": training.get(key) for key in _OF_A_METHOD}
    lineage |= {"checkpoint": checkpoint, "before": training.get("started_from", {}).get("method")}
    method = f"{training['algo']}-{Path(ran['env']['name']).name}-{method_digest(ran | lineage)}"
    return {
        "run": str(source.path.resolve()),
        "checkpoint": checkpoint,
        "method": method,
        "training": training,
    }


class Lineage:
    """Collects the tasks behind all that a training builds on, and keeps them out of its evaluation."""

    def __init__(self, config: Config, evaluator: Evaluator) -> None:
        self._config, self._evaluator = config, evaluator
        self._loaded: dict[str, LocalPolicy] = {}
        self.tasks: list[tuple[str, str]] = []
        self.weights_from = source = source_run(config.run)
        if source:
            self._add(source.trained_tasks())
            self._add(
                [(BEST, key) for key in sorted(source.chosen_keys() or ())] * (config.eval.checkpoint == BEST)
            )
        warmup = config.warmup
        self.chats = (
            read_chats(Path(warmup.data).expanduser(), warmup.successes_only) if warmup.data else None
        )
        self._add(self.chats.tasks if self.chats else [])

    def load_policy(self, name: str) -> "LocalPolicy":
        """A run's policy, or a plain model, with this run's precision and device."""
        from reflectgym.policies.local import load_policy

        if name not in self._loaded:
            model, weights = name, None
            if (Path(name).expanduser() / "config.yaml").is_file():
                _check_holds_a_policy(run := RunFolder.open(Path(name).expanduser()), None)
                self._add(run.trained_tasks())
                model, weights = from_run(run.config(), run)["model"], run.weights()
                check_base_model(run, model)
                model = str(run.base_model) if model == TINY else model
            settings = self._config.policy
            if settings.engine == "vllm":  # it holds the policy in training, and no other
                settings = replace(settings, engine="auto")
            self._loaded[name] = load_policy(model, settings, weights)
        return self._loaded[name]

    def _add(self, tasks: list[tuple[str, str]]) -> None:
        self._evaluator.check_unseen({key for _, key in tasks})
        self.tasks += tasks


def _check_holds_a_policy(run: RunFolder, checkpoint: str | None) -> None:
    ran = run.config()
    if ran["command"] != "train" or ran["algo"]["name"] == "retriever" or ran["policy"]["name"] != "local":
        raise InputError(
            f"{run.path} holds no policy of a warm start or of RL, so training can't build on it."
        )
    if is_null(checkpoint) and not run.is_finished:
        raise InputError(
            f"{run.path} has not finished. Finish it with resume=true, or name an eval.checkpoint=."
        )
