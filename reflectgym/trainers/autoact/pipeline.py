"""What AutoAct's and FireAct's runs share: attempt tasks, keep the correct trajectories, and fine-tune."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from reflectgym.envs import ToolEnv
from reflectgym.episode import Episode, Task
from reflectgym.evaluation.episodes import episode_row
from reflectgym.evaluation.evaluator import Evaluator
from reflectgym.evaluation.stages import StageEvaluations
from reflectgym.inference.settings import LoraSettings
from reflectgym.io.cache import fingerprint, stable_number
from reflectgym.policies import Policy
from reflectgym.policies.agents.baselines.react import react
from reflectgym.policies.agents.brief import Brief
from reflectgym.policies.agents.policy import Agent, AgentPolicy
from reflectgym.policies.dialogue import ChatModel
from reflectgym.policies.local import LocalPolicy
from reflectgym.storage.results import TrainingRecord
from reflectgym.storage.run_folder import RunFolder
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.autoact.differentiation import FineTuning, SFTDataset
from reflectgym.trainers.autoact.settings import SynthesisSettings
from reflectgym.trainers.autoact.stages import Stages
from reflectgym.trainers.autoact.synthesis import keep, read_trajectories, synthesise
from reflectgym.trainers.base import Trained
from reflectgym.trainers.settings import TrainSettings

ATTEMPTS = "trajectories"  # the name of their stage


@dataclass(frozen=True)
class LazyModel:
    """A model that makes data. It is loaded only for a stage that has yet to be done."""

    identity: Mapping[str, Any]
    load: Callable[[], ChatModel]


@dataclass(kw_only=True)
class Pipeline:
    """The base of both trainers. Making one checks the input, and nothing is written until `train`."""

    base: LocalPolicy
    base_name: str
    teacher: LazyModel
    env: ToolEnv
    evaluator: Evaluator
    brief: Brief | None
    settings: SynthesisSettings
    lora: LoraSettings
    rl: TrainSettings
    seed: int
    evaluate_untrained: bool

    def __post_init__(self) -> None:
        donor = self.settings.stages_from
        self._donor = RunFolder.open(Path(donor).expanduser()) if donor else None

    @property
    def summary(self) -> str:
        """The end of the line that announces the run."""
        return f"on {self.env.name}, with {self.settings.name}."

    def _begin(self, tracker: Tracker) -> None:
        self.tracker, self.stages = tracker, Stages(tracker, self._donor)
        self.evaluations = StageEvaluations(self.evaluator, tracker, self.seed)

    def _teach(self, agent: Agent = react) -> AgentPolicy:
        model = self.teacher.load().at_temperature(self.settings.temperature)
        return AgentPolicy("react", agent, model, self.settings.worked_examples, self.brief)

    def _attempts(
        self,
        stage: str,
        env: ToolEnv,
        tasks: Sequence[Task],
        count: int,
        maker: Callable[[], AbstractContextManager[Policy]],
        maker_identity: object,
    ) -> list[Episode]:
        """Attempt each task so many times. A task's attempts are neighbours, so they share their prompt."""
        settings, seed = self.settings, stable_number(self.seed, "synthesis", stage.removeprefix(ATTEMPTS))
        repeated = [task for task in tasks for _ in range(count)]

        def attempt(folder: Path) -> Mapping[str, float]:
            with maker() as policy:
                return synthesise(folder, policy, env, repeated, seed, self.tracker.saves)

        inputs = [env.identity(repeated), maker_identity, self.brief and self.brief.fingerprint, seed]
        inputs += [settings.worked_examples, settings.temperature]
        return read_trajectories(self.stages.do(stage, inputs, attempt))

    def _kept(self, stage: str, attempts: Sequence[Episode]) -> list[Episode]:
        inputs = [*map(episode_row, attempts), self.settings.filter, self.settings.trajectories]
        return read_trajectories(self.stages.do(stage, inputs, lambda to: keep(to, attempts, self.settings)))

    def _adapter(self, stage: str, dataset: SFTDataset, may_be_empty: bool = False) -> Path:
        settings = self.settings
        tuning = FineTuning(self.base, self.lora, settings, self.seed, self.rl.gradient_checkpointing)
        inputs = [self.base_name, self.base.settings.dtype, asdict(self.lora), self.seed]
        inputs += [
            settings.epochs,
            settings.batch_size,
            settings.learning_rate,
            *(asdict(sequence) for group in dataset.groups.values() for sequence in group),
        ]
        return self.stages.do(stage, inputs, lambda to: tuning.train(to, dataset, self.tracker, may_be_empty))

    def _results(self, supervision: str | None, more: TrainingRecord) -> Trained:
        shown = [made["worked_examples"] for made in self.stages.yields.values() if "worked_examples" in made]
        record: TrainingRecord = {
            "algo": self.settings.name,
            "warm_start": supervision,
            "teacher": self.teacher.identity["model"] if supervision else None,
            "filtered": self.settings.filter,
            "worked_examples": int(max(shown, default=0)),
            **more,
            "stages_fingerprint": fingerprint([self.stages.keys]),
        }
        return Trained({**self.evaluations.results(), "yields": self.stages.yields}, record)
