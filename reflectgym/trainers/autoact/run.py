"""A whole AutoAct run. It uses the environment's tools and grading, but none of its tasks for training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from reflectgym.actions import Call
from reflectgym.algorithms import GRPO
from reflectgym.algorithms.history import Schedule
from reflectgym.envs.data.env import question_key
from reflectgym.episode import Episode, Task
from reflectgym.errors import InputError, check_choice
from reflectgym.evaluation.episodes import episode_row
from reflectgym.inference.adapters import adapter_folder, copy_adapter
from reflectgym.inference.models import save_adapter
from reflectgym.io.cache import stable_number
from reflectgym.policies import Policy
from reflectgym.policies.agents.brief import Brief, Example, built_in_brief
from reflectgym.policies.agents.history import REFLECT, list_actions
from reflectgym.policies.agents.policy import Agent
from reflectgym.policies.agents.team import UNTRAINED, Team, role_instructions
from reflectgym.policies.local import with_adapters
from reflectgym.progress import note, warn
from reflectgym.rewards.rubric import REWARDS_VERSION
from reflectgym.storage.tracking import Tracker
from reflectgym.trainers.autoact.differentiation import cut_by_role
from reflectgym.trainers.autoact.grounding import Grounding, search_argument
from reflectgym.trainers.autoact.guidance import demonstrated, guided
from reflectgym.trainers.autoact.hindsight import Hindsight
from reflectgym.trainers.autoact.pipeline import ATTEMPTS, LazyModel, Pipeline
from reflectgym.trainers.autoact.questions import KIND, SINGLE, Pair, read_pairs
from reflectgym.trainers.autoact.selection import MAX_LIBRARY, Library, read_selection, select_tools
from reflectgym.trainers.autoact.self_instruct import SelfInstruct
from reflectgym.trainers.autoact.settings import AutoActSettings
from reflectgym.trainers.autoact.stages import StageCounts
from reflectgym.trainers.autoact.synthesis import solutions
from reflectgym.trainers.base import Trained
from reflectgym.trainers.rl.loop import train_rl

EXAMPLES = 2  # taken from the train split where there is no brief
PLAIN_DESCRIPTION = "Answer questions like the examples, with the help of tools."
QUESTION_TEMPERATURE = 0.8
KINDS_OF = {"hotpotqa": ["bridge", "comparison", "yes_no"], "musique": ["bridge"]}
_QUESTION_SETTINGS = ("questions", "per_round", "tries", "search_tool", "encoder", "similarity")


@dataclass(kw_only=True)
class AutoActTrainer(Pipeline):
    """Trains a team from a brief: it writes questions, picks tools, makes trajectories and fine-tunes."""

    meta_agent: LazyModel
    settings: AutoActSettings
    brief: Brief

    def __post_init__(self) -> None:
        super().__post_init__()
        env, settings = self.env, self.settings
        if env.cannot_pose:
            raise InputError(
                f"AutoAct writes its own questions, which {env.name} can't take: {env.cannot_pose}."
            )
        if not settings.fine_tune and (self.rl.steps or settings.rounds > 1):
            raise InputError(
                "algo.fine_tune=false leaves no adapters for train.steps or algo.rounds to go on from."
            )
        self.brief = self.brief or built_in_brief(env.name) or self._brief_from_data()
        self.brief = replace(self.brief, description=settings.description or self.brief.description)
        self.examples = [self.brief.posed(env, example) for example in self.brief.examples]
        self.library = Library(env.tool_pool(self.examples[0]), settings.library)
        for name in settings.tools:
            check_choice("algo.tools", name, self.library.specs)
        if not settings.tools and len(self.library.specs) > MAX_LIBRARY:
            raise InputError(
                f"The meta-agent reads at most {MAX_LIBRARY} tools. Choose with algo.tools=[a,b,c]."
            )
        list_actions(self.library.specs[name] for name in settings.tools or self.library.specs)
        Team({REFLECT: ""}, (), (), UNTRAINED).policy(self.base).check(env)
        searches = settings.search_tool in env.tool_pool(self.examples[0])
        self.grounded = searches if settings.grounded is None else settings.grounded
        self.kinds = list(
            dict.fromkeys(settings.kinds or KINDS_OF.get(env.name if self.grounded else "", [SINGLE]))
        )
        if self.kinds != [SINGLE] and not self.grounded:
            raise InputError("These algo.kinds are written from pages. Set algo.grounded=true.")
        has_pages = self.kinds != [SINGLE] and settings.fine_tune
        self.guided_attempts = settings.guided_attempts if has_pages else 0
        # A demonstration stands in for attempts that the filter has dropped.
        self.demonstrates = has_pages and settings.demonstrations and settings.filter
        self.is_guided = bool(self.guided_attempts or self.demonstrates)
        if self.is_guided:
            self._check_guidance()
        self.search = None
        if self.grounded:
            argument = search_argument(env, self.examples[0], settings.search_tool)
            self.search = Call(settings.search_tool, {argument: ""})

    def _check_guidance(self) -> None:
        settings, without = self.settings, "algo.guided_attempts=0 algo.demonstrations=false"
        if settings.tools and settings.search_tool not in settings.tools:
            raise InputError(
                f"Guided attempts call {settings.search_tool}. Add it to algo.tools, or set {without}."
            )
        if settings.reviews == "own" and self.env.settings.reflection != "off":
            raise InputError(f"Guided attempts have no reviews for algo.reviews=own to teach. Add {without}.")

    def train(self, tracker: Tracker) -> Trained:
        """Do each stage that is not yet done, and evaluate the team."""
        self._begin(tracker)
        run, settings = tracker.run, self.settings
        pairs = self._questions("", []) if settings.fine_tune else []
        team = self._team()
        untrained = replace(team, division=UNTRAINED)
        if self.evaluate_untrained or not settings.fine_tune:
            policy = untrained.policy(self.base, self.base.settings.examples, self.brief)
            self.evaluations.evaluate("untrained", policy, last=not settings.fine_tune)
        tuned, kept, tasks = run.checkpoints / "fine_tuned", list[Episode](), list[Task]()
        hindsight = Hindsight()
        for number in range(1, settings.rounds + 1) if settings.fine_tune else ():
            suffix = f"_round_{number}" if number > 1 else ""
            pairs += self._questions(suffix, pairs) if number > 1 else []
            new = [pair.task(self.env, f"made-{n}", self.search) for n, pair in enumerate(pairs)][
                len(tasks) :
            ]
            tasks += new
            attempts = self._synthesis(suffix, team, new, tuned if kept else None)
            kept += self._kept(f"kept{suffix}", attempts)
            if REFLECT in team.instructions and settings.reviews == "hindsight":
                hindsight += self._reviews(suffix, attempts)
            self._differentiate(suffix, team, kept, hindsight, tuned)
        examples = {f"example-{number}": task for number, task in enumerate(self.examples)}
        run.record_trained((id_, question_key(t)) for id_, t in (examples | {t.id: t for t in tasks}).items())
        if settings.fine_tune:
            self._finish(team, tasks, tuned)
        else:
            untrained.write(run.adapter)
        return self._results(
            "trajectories on self-made questions, judged by self-made answers" if kept else None,
            {
                "brief": asdict(self.brief),
                "meta_agent": self.meta_agent.identity["model"],
                "grounded": self.grounded,
                "kinds": self.kinds,
                "attempts": settings.attempts,
                "guided_attempts": self.guided_attempts,
                "demonstrated": self.demonstrates,
                "reviews": settings.reviews,
                "rounds": settings.rounds,
                "trajectories": len(kept),
                "rl_episodes": self.rl.steps * self.rl.episodes_per_step,
                "seed": self.seed,
            },
        )

    def _brief_from_data(self) -> Brief:
        note(f"The examples are the first {EXAMPLES} train tasks. policy.brief= gives others.")
        examples = tuple(Example(task.question, task.answers[0]) for task in self.env.tasks[:EXAMPLES])
        return Brief("the user's own", PLAIN_DESCRIPTION, examples)

    def _questions(self, suffix: str, earlier: Sequence[Pair]) -> list[Pair]:
        seed, env = stable_number(self.seed, "questions", suffix), self.env

        held_out = {question_key(task) for task in self.evaluator.env.tasks}

        def write(folder: Path) -> StageCounts:
            model = self.meta_agent.load().at_temperature(QUESTION_TEMPERATURE)
            grounding = Grounding(env, self.examples, self.settings) if self.grounded else None
            job = SelfInstruct(
                model, env, self.brief, self.settings, grounding, self.kinds, earlier, held_out, seed
            )
            return job.write(folder, self.tracker.saves)

        # The loop's settings have no bearing on questions.
        inputs: list[Any] = [
            env.with_settings(reflection="off", max_steps=1).identity([]),
            self.meta_agent.identity,
        ]
        inputs += [self.brief.fingerprint, self.grounded, seed, *map(asdict, earlier)]
        inputs += [getattr(self.settings, name) for name in _QUESTION_SETTINGS]
        inputs += [kind for kind in self.kinds if self.kinds != [SINGLE]]
        pairs = read_pairs(self.stages.do(f"questions{suffix}", inputs, write))
        # A stage taken from another run was filtered against that run's held-out split, not this one's.
        return [
            pair for pair in pairs if question_key(env.pose("", pair.question, pair.answer)) not in held_out
        ]

    def _team(self) -> Team:
        specs, count = self.library.specs, self.settings.tool_count
        names = list(dict.fromkeys(self.settings.tools or specs))
        if not self.settings.tools and len(specs) > count:
            # Worked examples can be shown only with their tools.
            worked = [e.steps for e in self.brief.examples if e.steps][: self.settings.worked_examples]
            needed = [self.settings.search_tool] * self.is_guided
            needed += [step.tool for steps in worked for step in steps if step.tool in specs]
            given = list(dict.fromkeys(needed))[:count]

            def select(folder: Path) -> StageCounts:
                model = self.meta_agent.load().at_temperature(0)
                return select_tools(folder, model, self.brief, specs, count, self.seed, given)

            inputs = [
                self.meta_agent.identity,
                self.brief.fingerprint,
                count,
                given,
                self.seed,
                *map(asdict, specs.values()),
            ]
            names = read_selection(self.stages.do("tools", inputs, select))
        note(f"The team's tools: {', '.join(names)}.")
        instructions = role_instructions(self.brief, [specs[name] for name in names], self.env.answer_form)
        if self.env.settings.reflection == "off":
            del instructions[REFLECT]
        return Team(instructions, tuple(names), self.library.sources(names), self.settings.division)

    def _synthesis(self, suffix: str, team: Team, tasks: Sequence[Task], tuned: Path | None) -> list[Episode]:
        """The attempts, then the demonstrations. The `tuned` team makes the free attempts of later rounds."""
        settings = self.settings
        env = team.equip(self.env).with_settings(max_steps=settings.synthesis_steps)
        if settings.reviews == "hindsight":
            env = env.with_settings(reflection="off")
        teacher = [self.teacher.identity, team.tools, team.library]

        @contextmanager
        def maker() -> Iterator[Policy]:
            if tuned is None:
                yield self._teach()
                return
            with with_adapters(self.base, tuned, team.adapters) as model:
                yield team.policy(model.at_temperature(settings.temperature))

        identity = (
            [self.base_name, self.base.describe(), asdict(team), self.stages.keys] if tuned else teacher
        )
        attempts = self._attempts(ATTEMPTS + suffix, env, tasks, settings.attempts, maker, identity)

        def follow_pages(stage: str, agent: Agent, count: int) -> list[Episode]:
            solved = solutions(attempts)
            left = [task for task in tasks if KIND in task.tags and task.id not in solved]
            if not (left and count):
                return []
            unreviewed = env.with_settings(reflection="off")
            return self._attempts(
                stage + suffix, unreviewed, left, count, lambda: nullcontext(self._teach(agent)), teacher
            )

        attempts += follow_pages("guided", guided, self.guided_attempts)
        return attempts + follow_pages("demonstrations", demonstrated, int(self.demonstrates))

    def _reviews(self, suffix: str, attempts: Sequence[Episode]) -> Hindsight:
        most = self.settings.trajectories
        inputs = [*map(episode_row, attempts), most]
        return Hindsight.read(self.stages.do(f"reviews{suffix}", inputs, Hindsight.of(attempts, most).write))

    def _differentiate(
        self, suffix: str, team: Team, kept: Sequence[Episode], hindsight: Hindsight, tuned: Path
    ) -> None:
        for name, dataset in cut_by_role(team, kept, hindsight, self.base, self.settings.filter).items():
            for_one_tool = name.startswith("tool_") and name != "tool_answer"
            if for_one_tool and not dataset.groups:
                warn(f"No kept trajectory uses {name.removeprefix('tool_')}, so its adapter stays untrained.")
            copy_adapter(self._adapter(f"adapter_{name}{suffix}", dataset, for_one_tool), tuned, name)

    def _finish(self, team: Team, tasks: Sequence[Task], tuned: Path) -> None:
        run, final = self.tracker.run, tuned

        def train_team(folder: Path) -> StageCounts:
            with with_adapters(self.base, tuned, team.adapters) as model:
                done = train_rl(
                    model,
                    self.env,
                    Schedule(tasks, self.seed),
                    self.rl,
                    GRPO(epsilon=self.settings.epsilon, beta=self.settings.beta),
                    self.seed,
                    self.tracker,
                    player=team.policy,
                )
                save_adapter(model.model, folder)
            return {"episodes": done.episodes}

        team.write(run.adapter)
        if self.rl.steps:
            self._evaluate("fine_tuned", team, tuned, last=False)
            inputs = [self.stages.keys, asdict(self.rl), self.settings.epsilon, self.settings.beta]
            inputs.append({name: asdict(reward) for name, reward in self.env.rubric.settings.items()})
            inputs.append(REWARDS_VERSION)
            final = self.stages.do(
                "rl", [*inputs, self.env.identity(tasks), self.base.describe()], train_team
            )
        for name in team.adapters:
            copy_adapter(adapter_folder(final, name), run.adapter, name)
        self._evaluate("rl" if self.rl.steps else "fine_tuned", team, run.adapter, last=True)

    def _evaluate(self, stage: str, team: Team, folder: Path, last: bool) -> None:
        with with_adapters(self.base, folder, team.adapters) as model:
            self.evaluations.evaluate(stage, team.policy(model), last)
