"""The Python API. Its keywords are the command line's keys, and the same settings give the same run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reflectgym.episode import Episode
from reflectgym.errors import InputError, did_you_mean
from reflectgym.evaluation.episodes import read_episodes
from reflectgym.evaluation.stored import current_results
from reflectgym.experiment.asking import LoadedRun
from reflectgym.experiment.evaluating import evaluation_config, run_evaluation
from reflectgym.experiment.isolation import isolated
from reflectgym.experiment.keywords import Keywords
from reflectgym.experiment.training import run_training, training_config
from reflectgym.storage.results import Results
from reflectgym.storage.run_folder import RunFolder


class Run(os.PathLike[str]):
    """A run folder: its scores, its episodes, and the policy that it trained.

    `train`, `evaluate` and `load_run` return one. It stands wherever the path of a run does.
    """

    def __init__(self, folder: RunFolder, keywords: Keywords) -> None:
        self._folder, self._keywords = RunFolder(folder.path.absolute()), keywords
        self._loaded: LoadedRun | None = None

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def config(self) -> dict[str, Any]:
        """Every setting that the run used, with a dictionary for each group."""
        return self._folder.config()

    @property
    def results(self) -> Results:
        """All of `results.json`: scores, intervals, breakdowns, each stage of training, and the protocol.

        An older run's intervals and verdict accuracy are worked out again, as a new run's would be.
        """
        if not self._folder.is_finished:
            raise InputError(f"{self.path} has not finished, so it has no results. Go on with resume=True.")
        return current_results(self._folder)

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric on the held-out tasks, such as `success`, from 0 to 1."""
        return self.results["metrics"]

    def episodes(self, stage: str | None = None) -> list[Episode]:
        """The episodes that were scored.

        Args:
            stage: A stage of training, such as `untrained` or `warm_start`. By default the last.
        """
        stages = list(self.results.get("stages", ()))
        if stage is not None and stage not in stages:
            known = f" It has: {', '.join(stages)}.{did_you_mean(stage, stages)}" if stages else ""
            raise InputError(f"{self.path} has no evaluation of the stage {stage}.{known}")
        path = self.path / ("episodes.jsonl" if stage in (None, *stages[-1:]) else f"episodes_{stage}.jsonl")
        if not path.exists():
            raise InputError(f"{self.path} scored a retriever, so it has no episodes.")
        return read_episodes(path)

    def ask(self, question: str) -> Episode:
        """Play one episode with the run's policy and tools. The first question loads the model.

        Args:
            question: The task. It has no gold answer, so the episode is not graded.

        Returns:
            The episode. Its `answer` is None if the policy gave none.
        """
        with isolated(self._keywords.objects):
            self._loaded = self._loaded or LoadedRun.load(self._folder, self._keywords.given)
            return self._loaded.ask(question)

    def export(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Write the model with its adapter merged in, as plain transformers loads it.

        Args:
            out: A new or empty folder. By default `export` inside the run.

        Returns:
            That folder. It also has the chat template, the system prompt, the tools and a model card.
        """
        from reflectgym.experiment.export import export_run

        with isolated(self._keywords.objects):
            return export_run(self._folder, self._keywords.given, None if out is None else Path(out))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        if not self._folder.is_finished:
            return f"Run({str(self.path)!r}, unfinished)"
        results = self.results
        metric = results["protocol"]["metric"]
        return f"Run({str(self.path)!r}, {metric}={results['metrics'][metric]:.3f}, n={results['n']})"


def train(**settings: Any) -> Run:
    """Train a policy or a retriever, score it on held-out tasks, and write a run folder.

    ```python
    run = reflectgym.train(env="toolworld", model="tiny", algo="dapo", train={"steps": 2})
    ```

    Args:
        **settings: The command line's keys, with a dictionary for a group. Objects stand wherever a path
            does: rows for `env.data`, `env.corpus` and `warmup.data`; functions, classes and instances
            for `env.tools`; a function for a reward or for `algo.estimator`; a class or an instance for
            `env` and `algo`; and `(model, tokenizer)` for `model`.

    Returns:
        The finished run.

    Raises:
        InputError: A setting, a file or a model can't be used. Nothing has been written yet.
        ServiceError: Too many episodes failed. The run can go on with `resume=True`.
        RewardError: A reward raised, or returned no score.
    """
    keywords = _with_run(settings.get("run"), settings)
    with isolated(keywords.objects):
        return Run(run_training(training_config(keywords.given)), Keywords(objects=keywords.objects))


def evaluate(**settings: Any) -> Run:
    """Score a policy on held-out tasks, and write a run folder.

    ```python
    reflectgym.evaluate(run="runs/a", env={"name": "custom", "data": rows, "tools": [my_function]})
    ```

    Args:
        **settings: As for `train`. `run` is a trained run or its path, whose settings are the defaults.
            Without it, `policy` or `model` says what to score.

    Returns:
        The finished evaluation.

    Raises:
        InputError: A setting, a file or a model can't be used, or the tasks were trained on.
        ServiceError: Too many episodes failed. The run can go on with `resume=True`.
    """
    keywords = _with_run(settings.get("run"), settings)
    with isolated(keywords.objects):
        return Run(run_evaluation(evaluation_config(keywords.given)), Keywords(objects=keywords.objects))


def load_run(path: str | os.PathLike[str], **settings: Any) -> Run:
    """Open a run folder. This reads no model and runs none of the run's code.

    Args:
        path: The `out` of a run.
        **settings: Changes for `ask` and `export`, as for `evaluate`. Examples are `trust=True`,
            `eval={"checkpoint": "best"}`, and tools that could not be saved with the run.

    Raises:
        InputError: The folder holds no run.
    """
    return Run(RunFolder.open(Path(path).expanduser()), _with_run(path, settings))


def _with_run(run: object, settings: Mapping[str, Any]) -> Keywords:
    """A `Run` still has the objects that it was made with."""
    keywords = Keywords.read(settings)
    if not isinstance(run, Run):
        return keywords
    return Keywords(run._keywords.given | keywords.given, run._keywords.objects | keywords.objects)
