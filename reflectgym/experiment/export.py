"""Exporting a run's policy: a merged model that plain transformers loads, with its prompt and a card."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from reflectgym.errors import InputError
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.stored import current_results
from reflectgym.experiment.builders import build_env
from reflectgym.experiment.config import Config
from reflectgym.experiment.evaluating import resolve_evaluation
from reflectgym.experiment.keys import Given
from reflectgym.experiment.model_card import ModelCard
from reflectgym.experiment.prompt_forms import prompt_forms
from reflectgym.experiment.unread import Job, refuse_unread
from reflectgym.io.files import file_digest
from reflectgym.io.hub import without_bars
from reflectgym.policies.settings import TEAM, TINY
from reflectgym.progress import warn
from reflectgym.rewards import default_rewards
from reflectgym.storage.results import Results, Summary
from reflectgym.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from reflectgym.inference.chat import ChatFormat

_WEIGHTS = "*.safetensors"
_FIXED = ("run", "policy.name", "policy.examples", "policy.brief", "eval.split")
_NO_THINKING = "{% if enable_thinking is not defined %}{% set enable_thinking = false %}{% endif %}"


def export_run(run: RunFolder, given: Given, out: Path | None = None) -> Path:
    """Write a run's model with its adapter merged in, its tokenizer, its prompt, its tools and a card.

    Args:
        run: A run that trained one policy.
        given: Changes to the run's settings, such as `eval.checkpoint` and `trust`.
        out: A new or empty folder. By default `export` inside the run.

    Returns:
        That folder.

    Raises:
        InputError: The run holds no single trained policy, or the folder is in use. Nothing is left behind.
    """
    out = run.path / "export" if out is None else out.expanduser()
    _check_free(out)
    config = _config(run, given)
    adapter = _adapter(run, config.eval.checkpoint)
    played = next(map(read_episodes, sorted(run.path.glob("episodes*.jsonl"))), [])
    # Nothing is scored, so the user's rewards need not be at hand.
    env = build_env(replace(config, rewards=default_rewards()), config.eval.split)
    forms = prompt_forms(env, played, config.policy.name == "react")

    model, chat, revision = _merged_model(run, config, adapter)
    _set_generation(model, chat, config)
    results: Results | None = current_results(run) if run.is_finished else None
    scores = _scores(run, results, adapter) if results else None
    if results and config.lora.enabled and not _has_its_base(run, config, given, revision):
        warn(f"{config.model} may not be the base model that the run scored, so the card has no scores.")
        scores = None
    card = ModelCard(config, run.config(), results, scores, forms).text()
    with _drafting(out) as draft, without_bars():
        model.save_pretrained(draft)
        chat.tokenizer.save_pretrained(draft)
        for folder, form in forms.items():
            form.write(draft / folder)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return out


def _config(run: RunFolder, given: Given) -> Config:
    if key := next((key for key in _FIXED if key in given), None):
        raise InputError(
            f"An export is of the policy as it was trained. Leave out {key.removesuffix('.name')}=."
        )
    saved = run.config()
    if saved["command"] == "train" and saved["algo"]["name"] == "retriever":
        raise InputError(
            f"{run.path} holds a retriever, and no policy. Use it with retriever.model={run.path}."
        )
    if saved["command"] == "train" and saved["policy"]["name"] == TEAM:
        raise InputError(
            f"{run.path} holds a team, which is not one model: each role has an adapter and a prompt. "
            f"Use it with reflectgym ask, or load a role's adapter from {run.adapter} with PEFT."
        )
    config = resolve_evaluation({**given, "run": str(run.path)}).config
    refuse_unread(config, given, Job.ASKING)
    return config


def _adapter(run: RunFolder, checkpoint: str | None) -> Path:
    kept = sorted({weights.parent.name for weights in run.checkpoints.glob(f"*/{_WEIGHTS}")})
    choices = f"Choose eval.checkpoint= from: {', '.join(kept)}." if kept else "It has no checkpoints."
    if checkpoint and checkpoint not in kept:
        raise InputError(f"{run.path} has no checkpoint {checkpoint}. {choices}")
    if not checkpoint and not run.is_finished:
        raise InputError(f"{run.path} has not finished, and can go on with resume=true. {choices}")
    return run.weights(checkpoint)


def _scores(run: RunFolder, results: Results, adapter: Path) -> Summary | None:
    """A run scores its final adapter and each stage. A checkpoint may have the same weights as any."""
    stages = [(run.checkpoints / stage, scores) for stage, scores in results.get("stages", {}).items()]
    wanted = _digests(adapter)
    return next(
        (scores for one, scores in [(run.weights(), results), *stages] if _digests(one) == wanted), None
    )


def _digests(folder: Path) -> list[str]:
    return [file_digest(file) for file in sorted(folder.glob(_WEIGHTS))]


def _has_its_base(run: RunFolder, config: Config, given: Given, revision: str | None) -> bool:
    if "model" in given and config.portable()["model"] != run.config()["model"]:
        return False
    return run.results()["protocol"].get("model_revision") in (None, revision)


def _merged_model(
    run: RunFolder, config: Config, adapter: Path
) -> tuple["PreTrainedModel", "ChatFormat", str | None]:
    """The model, its chat format, and the base's commit on the hub. It keeps transformers' own attention."""
    from reflectgym.inference.adapters import is_whole_model, load_adapters, merge_adapter
    from reflectgym.inference.models import hub_revision, load_model

    name, settings = (
        str(run.base_model) if config.model == TINY else config.model,
        replace(config.policy, device="cpu"),
    )
    if is_whole_model(adapter):
        return *load_model(str(adapter), settings), None
    base, chat = load_model(name, settings)
    dtypes = {key: tensor.dtype for key, tensor in base.state_dict().items()}
    model = merge_adapter(load_adapters(base.float(), adapter))
    for key, tensor in chain(model.named_parameters(), model.named_buffers()):
        tensor.data = tensor.data.to(dtypes.get(key, tensor.dtype))
    return model, chat, hub_revision(name)


def _set_generation(model: "PreTrainedModel", chat: "ChatFormat", config: Config) -> None:
    """Make the run's way of prompting and decoding the default, in the place of the base model's."""
    from transformers import GenerationConfig

    from reflectgym.inference.chat import FIXED_CLOCK

    chat.add_stop_tokens(model.generation_config.eos_token_id)
    temperature, padding = config.policy.temperature, chat.tokenizer.pad_token_id
    model.generation_config = GenerationConfig(
        eos_token_id=sorted(chat.stop_tokens),
        pad_token_id=chat.end_of_turn if padding is None else padding,
        max_new_tokens=config.policy.max_action_tokens,
        do_sample=bool(temperature),
        **({"temperature": temperature, "top_k": 0} if temperature else {}),
    )
    template = chat.tokenizer.get_chat_template()
    chat.tokenizer.chat_template = (
        FIXED_CLOCK * ("strftime_now" in template) + _NO_THINKING * ("enable_thinking" in template) + template
    )


def _check_free(out: Path, draft: Path | None = None) -> None:
    is_empty = out.is_dir() and all(path == draft for path in out.iterdir())
    if (out.exists() or out.is_symlink()) and not is_empty:
        raise InputError(f"{out} is in use, and is never overwritten. Choose a new or empty folder as out=.")


@contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """A hidden folder to write in. Its files appear in `out` only once all are written."""
    try:
        # A folder that is there already stays, since it may be a mount point or the working directory.
        home = out if out.is_dir() else out.parent
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=home) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
            _check_free(out, out / Path(scratch).name)
            if out.is_dir():
                for path in list(draft.iterdir()):
                    path.rename(out / path.name)
            else:
                draft.rename(out)
    except OSError as error:
        raise InputError(f"Can't write to {out}: {error.strerror or error}. Choose another out=.") from error
