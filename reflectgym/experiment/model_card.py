"""The model card of an export. It is meant to be published, so it names no path, address or secret."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from reflectgym.evaluation.statistics import CONFIDENCE
from reflectgym.evaluation.verdicts import VERDICT_ACCURACY
from reflectgym.experiment.config import Config
from reflectgym.experiment.prompt_forms import PromptForm
from reflectgym.masking import mask_message
from reflectgym.policies.settings import TINY
from reflectgym.storage.results import Results, Summary

_SNIPPET = """\
import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

folder = Path(".")  # the folder of this card
tokenizer = AutoTokenizer.from_pretrained(folder{options})
model = AutoModelForCausalLM.from_pretrained(folder{options})


def first_message(question, tools=None, prompts={prompts}):
    form = json.loads((prompts / "prompt.json").read_bytes())
    system_prompt = (prompts / "system_prompt.txt").read_bytes().decode()
    listed = "".join("\\n" + form["tools"][name] for name in tools or form["offered"])
    text = system_prompt + form["before_tools"] + listed + form["before_question"] + question
    return {{"role": "user", "content": text}}


def act(messages):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
    if written[-1] in model.generation_config.eos_token_id:
        written.pop()
    return tokenizer.decode(written, clean_up_tokenization_spaces=False)


print(act([first_message("Your question")]))
"""


@dataclass(frozen=True)
class ModelCard:
    """What is known of an exported model."""

    config: Config
    trained_with: Mapping[str, Any]
    """The run's own settings, as it saved them."""
    results: Results | None
    """None if the run has not finished."""
    scores: Summary | None
    """The scores of the very weights that are exported, if the run has them."""
    forms: Mapping[str, PromptForm]

    def text(self) -> str:
        """The card as Markdown, under the metadata that the Hugging Face hub reads."""
        sections = [f"---\n{self._metadata()}\n---", f"# {self._title}", self._summary()]
        sections += ["## How to use it", *self._usage(), "## Scores", *self._scores()]
        sections += ["## Training", _yaml_block(self._training())]
        if self.results and self.scores:
            protocol = {k: v for k, v in self.results["protocol"].items() if k != "training"}
            sections += ["## Protocol", "The scores hold under these conditions.", _yaml_block(protocol)]
        return "\n\n".join(sections) + "\n"

    @property
    def _title(self) -> str:
        names = " and ".join(form.env for form in self.forms.values())
        return _public(self.config.name or f"{Path(self.config.model).name} on {names}")

    @property
    def _hub_name(self) -> str | None:
        model = self.config.model
        return None if model == TINY or Path(model).expanduser().is_dir() else model

    @property
    def _has_correction(self) -> bool:
        return bool(self.results and self.results["protocol"]["training"].get("correction"))

    def _metadata(self) -> str:
        scored = None
        if self.results and self.scores and not self.results["protocol"].get("tasks_trained_on"):
            protocol = self.results["protocol"]
            metric, env = protocol["metric"], protocol["env"]
            value = self.scores["metrics"][metric]
            scored = [EvalResult("text-generation", env, env, metric, value, dataset_split=protocol["split"])]
        return ModelCardData(
            base_model=self._hub_name,
            library_name="transformers",
            pipeline_tag="text-generation",
            tags=["reflectgym", "tool-use"],
            model_name=self._title,
            eval_results=scored,
        ).to_yaml()

    def _summary(self) -> str:
        model, checkpoint = self.config.model, self.config.eval.checkpoint
        if self._hub_name:
            base = f"[{model}](https://huggingface.co/{model})"
        elif model == TINY:
            base = "reflectgym's tiny random model"
        else:
            base = f"the local model `{_public(Path(model).name)}`"
        adapter = f"checkpoint `{_public(checkpoint)}`" if checkpoint else "final adapter"
        weights = f"The run's {adapter} is merged into its weights."
        if not self.config.lora.enabled:
            weights = "All its weights were fine-tuned" + (
                f", and these are the {adapter}." if checkpoint else "."
            )
        text = (
            f"This is {base}, trained with reflectgym to use tools. {weights} "
            "The terms of the base model and of the training data still apply."
        )
        if self._has_correction and checkpoint != "warm_start":
            text += " Its training included on-policy correction, which the train labels supervise."
        if self.config.policy.dtype != "float32":
            text += (
                f" The weights were merged in float32 and rounded to {self.config.policy.dtype}, "
                "so some actions may differ from the run's."
            )
        return text

    def _usage(self) -> list[str]:
        first = next(iter(self.forms))
        snippet = _SNIPPET.format(
            options=", trust_remote_code=True" * self.config.policy.trust_remote_code,
            prompts="folder" if first == "." else f'folder / "{first}"',
        )
        paragraphs = [
            "The model was trained with the system prompt, the tools and the task together in the first "
            "**user** message. Build that message as below, and don't pass `tools=` to the chat template.",
            f"```python\n{snippet}```",
        ]
        if first != ".":
            paragraphs.append("Each kind of task has its own prompt. Choose its folder with `prompts=`.")
        for folder, form in self.forms.items():
            paragraphs.append(("" if folder == "." else f"`{folder}`: ") + self._about(form))
        return paragraphs

    def _about(self, form: PromptForm) -> str:
        sentences = ["`tools.json` declares the tools. You supply the code that runs them."]
        if form.differs_by_task:
            sentences.append(
                "Tasks had tools of their own, and the file has those of a sample. "
                "For another tool, add a line of the same form to `prompt.json`."
            )
        if form.is_retrieved:
            sentences.append("A prompt listed only the tools that a retriever found for its question.")
        if form.is_retrieved or form.differs_by_task:
            sentences.append("Give `first_message` the names to list. Its default is one task's list.")
        if form.single_turn:
            sentences.append("An episode is one action, which gets no results.")
        else:
            count = "" if self.config.policy.name == "react" else ", and a last line `Steps left: N`"
            sentences.append(
                "To go on, add the action as an assistant message. Then add a user message with a line "
                f"`Result: …` or `Error: …` for each call{count}."
            )
        if form.context == "full":
            sentences.append("In training, that message also numbered the calls and tracked the plan.")
        return " ".join(sentences)

    def _scores(self) -> list[str]:
        if not self.results or not self.scores:
            checkpoint = self.config.eval.checkpoint
            setting = f" eval.checkpoint={_public(checkpoint)}" if checkpoint else ""
            return [
                "The run has no held-out scores for these weights. "
                f"To measure them, run `reflectgym evaluate run=RUN{setting}`."
            ]
        protocol, scores = self.results["protocol"], self.scores
        seen = protocol.get("tasks_trained_on")
        kind = f"tasks, of which **{seen} were trained on**," if seen else "held-out tasks"
        method = self.results["interval_method"]
        scored = "the adapter, before merging," if self.config.lora.enabled else "these weights"
        rows = [_row(name, scores, name) for name in scores["metrics"]]
        for part, summary in scores.get("by", {}).get("env", {}).items():
            if (metric := protocol["metric"]) in summary["metrics"]:
                rows.append(_row(f"{metric} on {_public(part)}", summary, metric))
        return [
            f"The run scored {scored} on n = {scores['n']} {kind} from the "
            f"`{_public(protocol['split'])}` split of {protocol['env']}. Errors: {scores['errors']}. Those "
            f"are episodes that failed on every try, and are left out. The official metric is "
            f"`{protocol['metric']}`. The intervals (`{method}`) are over tasks, for one training seed.",
            "\n".join([f"| Metric | Mean | {CONFIDENCE:.0%} interval | n |", "|---|---|---|---|", *rows]),
        ]

    def _training(self) -> dict[str, Any]:
        groups = ["algo", "seed", "env", "rewards", "lora", "train"]
        groups += ["warmup"] * (self.config.policy.name == "local")
        # An unfinished run has no record, so its settings say whether it had a correction.
        if "correction" in self.trained_with and (self._has_correction or not self.results):
            groups.append("correction")
        record = self.results["protocol"]["training"] if self.results else {"finished": False}
        return {"whole_run": record, **{group: self.trained_with[group] for group in groups}}


def _row(label: str, summary: Summary, metric: str) -> str:
    low, high = summary["intervals"][metric]
    mean, count = summary["metrics"][metric], summary["counts"][metric]
    if metric == VERDICT_ACCURACY:
        label += f" (chance is {summary['verdict_chance']:.3f})"
    return f"| {label} | {mean:.3f} | {low:.3f} to {high:.3f} | {count} |"


def _yaml_block(settings: Mapping[str, Any]) -> str:
    return f"```yaml\n{yaml.safe_dump(_public_settings(settings), sort_keys=False, allow_unicode=True)}```"


def _public_settings(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {_public(k): _public_settings(one, k) for k, one in value.items() if one is not None}
    if isinstance(value, list):
        return [_public_settings(one, key) for one in value]
    if key == "system_prompt":
        return "see system_prompt.txt"
    return _public(value) if isinstance(value, str) else value


def _public(text: str) -> str:
    """A setting with only the last name of each path, and with no address, command line or secret."""
    if text.startswith("mcp:"):
        return "an MCP server"
    if "://" in text:
        return "an address"
    return mask_message(re.sub(r"(?<![\w.-])~?/[^:]*", lambda path: Path(path[0]).name, text))
