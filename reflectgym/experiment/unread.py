"""Which settings each job reads. One that it would ignore is refused, so that no result is misread."""

from collections.abc import Collection, Iterable
from dataclasses import asdict
from enum import StrEnum

from reflectgym.algorithms import GRPO
from reflectgym.algorithms.registry import is_built_in
from reflectgym.errors import InputError
from reflectgym.experiment.config import Config
from reflectgym.policies.settings import BASELINES, ENDPOINT, SCRIPTED, TEAM
from reflectgym.progress import warn
from reflectgym.trainers.autoact.settings import SynthesisSettings
from reflectgym.trainers.retriever.settings import RetrieverTraining


class Job(StrEnum):
    """What a command does, in the words that a message uses."""

    POLICY = "training a policy"
    TRAJECTORIES = "training on trajectories"
    RETRIEVER = "training a retriever"
    EPISODES = "evaluating a policy"
    RETRIEVAL = "evaluating a retriever"
    PLAYING = "playing by hand"
    ASKING = "using a run"
    SERVING = "serving an environment"


_TRAINING = ("algo", "lora", "warmup", "correction", "train", "eval.untrained")
_EVALUATION = ("run", "trust", "task", "eval.checkpoint")
_ENV_DATA = "An environment's tasks come from env.data=."

# For each job, the settings that it doesn't read, with what the user may have meant.
_UNREAD: dict[Job, dict[tuple[str, ...], str]] = {
    Job.POLICY: {
        ("task", "policy.name", "task_id"): "Did you mean to evaluate?",
        ("data",): _ENV_DATA,
        ("endpoint", "policy.brief", "policy.examples", "policy.trials"): "Did you mean algo=autoact?",
    },
    Job.TRAJECTORIES: {
        (*_EVALUATION, "policy.name", "policy.trials", "task_id"): "Did you mean to evaluate?",
        ("data",): _ENV_DATA,
        ("warmup", "correction"): "Its recipe is under algo., such as algo.epochs=.",
        ("lora.enabled",): "Each role is a LoRA.",
    },
    Job.RETRIEVER: {
        (*_EVALUATION, "task_id", "policy", "endpoint", "rewards"): "Did you mean to evaluate?",
        ("train", "warmup", "correction", "lora"): "Its recipe is under algo., such as algo.epochs=.",
        ("retriever",): "model= names the encoder to start from.",
        ("eval",): "To score on a slice of the train split, set algo.held_out_queries=0.1.",
    },
    Job.EPISODES: {
        _TRAINING: "It is a setting of training.",
        ("data",): _ENV_DATA,
        ("task_id",): "It is a setting of reflectgym play.",
    },
    Job.PLAYING: {
        (*_TRAINING, "policy", "endpoint", "task", "out", "resume", "name"): "Did you mean to evaluate?",
        ("eval.checkpoint", "eval.attempts", "eval.limit"): "Did you mean to evaluate?",
        ("data",): _ENV_DATA,
    },
    Job.ASKING: {
        _TRAINING: "It is a setting of training.",
        ("out", "resume", "name", "task", "task_id", "data", "wandb"): "Did you mean to evaluate?",
        ("eval.attempts", "eval.limit", "eval.allow_trained"): "Did you mean to evaluate?",
    },
    Job.SERVING: {
        ("eval.split",): "Did you mean serve.split=?",
        ("seed", "task_id"): "A client gives it to reset.",
        ("data",): _ENV_DATA,
        (*_TRAINING, *_EVALUATION, "eval", "model", "policy", "endpoint"): "The client has the policy.",
        ("profile", "out", "resume", "name", "wandb"): "A server makes no run.",
    },
    Job.RETRIEVAL: {
        _TRAINING: "It is a setting of training.",
        ("model",): "The encoder is retriever.model=.",
        (
            "policy",
            "endpoint",
            "rewards",
            "task_id",
            "eval.checkpoint",
            "eval.attempts",
        ): "It is a setting of episodes.",
    },
}


def _job_of(config: Config) -> Job:
    if config.command == "evaluate":
        return Job.RETRIEVAL if config.task == "retrieval" else Job.EPISODES
    if isinstance(config.algo, GRPO):
        return Job.POLICY
    return Job.TRAJECTORIES if isinstance(config.algo, SynthesisSettings) else Job.RETRIEVER


def refuse_unread(config: Config, given: Collection[str], job: Job | None = None) -> None:
    """Raise for the first given key that the job would ignore. By default it is the config's own job."""
    job = job or _job_of(config)
    unread = dict(_UNREAD[job])
    unread["command", "given"] = "It only records how a run was made."
    if config.data:
        unread["env",] = "data= takes the place of an environment."
    if job in (Job.EPISODES, Job.ASKING):
        unread.update(_unread_by_policy(config))
    if job == Job.TRAJECTORIES:
        unread.update(_unread_by_pipeline(config))
    if isinstance(config.algo, RetrieverTraining):
        unread.update(_unread_by_retriever(config.algo, given))
    if config.train.vllm != "server":
        unread["train.vllm_url",] = "Add train.vllm=server."
    if config.train.vllm != "colocate":
        unread["train.vllm_memory", "train.vllm_tensor_parallel"] = "Add train.vllm=colocate."
    if not config.lora.enabled:
        unread["lora.rank", "lora.alpha", "lora.dropout", "lora.targets", "lora.depth"] = (
            "lora.enabled is false."
        )
    if not config.warmup.data:
        unread.setdefault(("warmup.successes_only",), "Add warmup.data=.")
    if not config.run:
        unread.setdefault(("eval.checkpoint", "trust"), "Name its run with run=.")
    if config.retriever.name == "bm25":
        unread["retriever.model", "retriever.index"] = "BM25 has no encoder. Add retriever=dense or fused."
    if config.retriever.name in ("bm25", "dense"):
        unread["retriever.dense_weight",] = "Add retriever=fused."
    if job == Job.POLICY and isinstance(config.algo, GRPO):
        _warn_of_unread_by_algorithm(config.algo, given)
    for key in given:
        if (key, job, config.policy.name) == ("policy.name", Job.POLICY, "local"):
            continue
        # Evaluation, too, reads where vLLM runs.
        serves = key.startswith("train.vllm") and job == Job.EPISODES and config.is_local
        for groups, hint in unread.items():
            if not (serves and groups == _TRAINING) and any(
                key == group or key.startswith(f"{group}.") for group in groups
            ):
                raise InputError(f"{key.removesuffix('.name')}= does nothing when {job}. {hint}")


def _warn_of_unread_by_algorithm(algo: GRPO, given: Iterable[str]) -> None:
    """These are let through, so that one sweep can give several algorithms the same settings."""
    # The user's own class may read any of them.
    unread = {f"algo.{key}" for key in algo.unread_settings()} if is_built_in(algo) else set()
    for key in filter(unread.__contains__, given):
        warn(f"{key}= does nothing under algo={algo.name}.")


def _unread_by_policy(config: Config) -> dict[tuple[str, ...], str]:
    name = config.policy.name
    unread: dict[tuple[str, ...], str] = {}
    if name in SCRIPTED:
        unread["model", "eval.checkpoint", "policy.engine"] = f"policy={name} has no model."
    if config.is_served:
        of_the_server = ("model", "eval.checkpoint", "policy.max_tokens", "policy.dtype", "policy.engine")
        unread[of_the_server] = "The server decides that."
    else:
        unread["endpoint",] = "Give endpoint.url=, with policy=endpoint or a baseline."
    if name not in (*BASELINES, TEAM):
        unread["policy.brief", "policy.examples"] = "Only the baselines are shown examples."
    if name != "reflexion":
        unread["policy.trials",] = "It is a setting of policy=reflexion."
    return unread


def _unread_by_pipeline(config: Config) -> dict[tuple[str, ...], str]:
    algo = asdict(config.algo)
    unread: dict[tuple[str, ...], str] = {}
    if ENDPOINT not in (algo["teacher"], algo.get("meta_agent")):
        unread["endpoint",] = "Add algo.teacher=endpoint or algo.meta_agent=endpoint."
    if not config.train.steps:
        of_rl = asdict(config.train).keys() - {"steps", "gradient_checkpointing"}
        hint = "It is RL's, and train.steps is 0. Fine-tuning is under algo., such as algo.learning_rate=."
        unread[*(f"train.{name}" for name in of_rl), "algo.epsilon", "algo.beta"] = hint
    if algo.get("grounded") is False:
        unread["algo.search_tool", "algo.encoder", "algo.similarity"] = "Add algo.grounded=true."
    return unread


def _unread_by_retriever(algo: RetrieverTraining, given: Collection[str]) -> dict[tuple[str, ...], str]:
    """A part that the user turns off may keep its settings, so that one sweep can have it on and off."""
    of_lora = tuple(f"algo.{name}" for name in asdict(algo) if name.startswith("lora_"))
    parts = {
        "generative_weight": ("algo.levels", "algo.codes"),
        "lora_epochs": (*of_lora, "algo.anchor_weight"),
    }
    return {
        keys: f"Set algo.{switch} above 0."
        for switch, keys in parts.items()
        if not getattr(algo, switch) and f"algo.{switch}" not in given
    }
