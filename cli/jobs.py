"""Which settings each job reads. One that it would ignore is refused, lest a wrong number be trusted."""

from collections.abc import Iterable

from reflectgym.cli.config import Config
from reflectgym.errors import InputError

_TRAINING = ("algo", "lora", "warmup", "train", "eval.untrained")
_EVALUATION = ("run", "task", "eval.checkpoint")
_ENV_DATA = "An environment's tasks come from env.data=."

# For each job, the settings that it doesn't read, with what the user may have meant.
_UNREAD: dict[str, dict[tuple[str, ...], str]] = {
    "training a policy": {
        (*_EVALUATION, "policy.name", "task_id"): "Did you mean to evaluate?",
        ("data",): _ENV_DATA,
    },
    "training a retriever": {
        (*_EVALUATION, "task_id", "policy", "rewards"): "Did you mean to evaluate?",
        ("train", "warmup", "lora"): "Its recipe is under algo., such as algo.epochs=.",
        ("retriever",): "model= names the encoder to start from.",
        ("eval",): "To score on a slice of the train split, set algo.held_out_queries=0.1.",
    },
    "evaluating a policy": {
        _TRAINING: "It is a setting of training.",
        ("data",): _ENV_DATA,
        ("task_id",): "It is a setting of reflectgym play.",
    },
    "evaluating a retriever": {
        _TRAINING: "It is a setting of training.",
        ("model",): "The encoder is retriever.model=.",
        ("policy", "rewards", "task_id", "eval.checkpoint"): "It is a setting of episodes.",
    },
}


def refuse_unread(job: str, config: Config, given: Iterable[str]) -> None:
    unread = dict(_UNREAD[job])
    if config.data:
        unread["env",] = "data= takes the place of an environment."
    if config.policy.name != "local":
        unread["model", "eval.checkpoint"] = f"policy={config.policy.name} has no model."
    if not config.run:
        unread.setdefault(("eval.checkpoint",), "Name its run with run=.")
    if config.retriever.name == "bm25":
        unread["retriever.model", "retriever.index"] = "BM25 has no encoder. Add retriever=dense or fused."
    if config.retriever.name in ("bm25", "dense"):
        unread["retriever.dense_weight",] = "Add retriever=fused."
    for key in given:
        if key == "policy.name" and config.policy.name == "local" and job == "training a policy":
            continue
        for groups, hint in unread.items():
            if any(key == group or key.startswith(f"{group}.") for group in groups):
                raise InputError(f"{key.removesuffix('.name')}= does nothing when {job}. {hint}")
