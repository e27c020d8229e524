"""One episode while it is played: the loop from an action to its observation and rewards."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from reflectgym.actions import REVIEW_VERDICTS, Action, parse_action
from reflectgym.envs.loop.context import MOVE_FORM, PLAN_FORM, REVIEW_FORM, Context
from reflectgym.envs.loop.family import TaskFamily, is_graded
from reflectgym.envs.loop.measures import measure
from reflectgym.envs.loop.toolbox import FIND_TOOLS, Toolbox
from reflectgym.envs.loop.turns import turns_passed, whole_grade
from reflectgym.episode import Due, Step, Stop
from reflectgym.rewards import Rubric

LOOP_LENGTH = 3  # this many identical steps in a row end an episode


class Session:
    """The state of one episode. It asks its family of tasks only through the hooks of `TaskFamily`."""

    def __init__(self, family: TaskFamily, toolbox: Toolbox, rubric: Rubric, instructions: str) -> None:
        self.family, self.toolbox, self.rubric = family, toolbox, rubric
        self.episode, self.settings = family.episode, family.settings
        self.due = Due.NOTHING
        self.steps_left = self.settings.max_steps
        self.scores: dict[str, float] = {}
        self._graded = is_graded(self.episode.task)
        self._context = Context(self.settings, self.episode.task.question)
        specs = [tool.spec for tool in toolbox.candidates.values()]
        self.episode.prompt = self._context.opening(instructions, specs)

    def step(self, action: str) -> Step:
        """Play one action. If that sets `episode.stop`, the caller must call `end`."""
        step = Step(parse_action(action), self.due, turn=self.episode.turn)
        self.episode.steps.append(step)
        try:
            self.episode.stop = self._review(step) if step.due == Due.REVIEW else self._move(step)
        except BaseException:
            self.close()
            raise
        # Any reward may read the gold answer, so a question that has none gets no rewards.
        if self._graded:
            scores = self.rubric.scores(self.episode)
            step.rewards, self.scores = self.rubric.change(self.scores, scores), scores
        return step

    def end(self, stop: Stop) -> None:
        """Record why the episode stopped and its metrics, and close its tools."""
        episode = self.episode
        episode.stop = stop
        grade = whole_grade(episode) or (episode.answered[-1].grade if episode.answered else None)
        unanswered = dict.fromkeys(self.family.grade_names if self._graded else (), 0.0)
        metrics = {**(grade or unanswered), **measure(episode)}
        if episode.task.follow_ups:
            metrics["turns_passed"] = fmean(turns_passed(episode))
        if self.toolbox.index is not None and episode.task.needs:
            missed = self.toolbox.misses_a_gold_tool()
            metrics["retrieval_miss"] = missed
            metrics["policy_error"] = not missed and not metrics["success"]
        episode.metrics = {name: float(value) for name, value in metrics.items()}
        self.close()
        if self._graded and episode.steps and not self.rubric.is_deferred:
            self.rubric.finish([episode])

    def close(self) -> None:
        """Close what the episode's tools opened."""
        self.toolbox.scope.close()

    def _move(self, step: Step) -> Stop | None:
        action, rules = step.action, self.family.turn_rules
        ends_in_prose = rules.prose_ends_turn and not action.calls and not action.problems
        is_last_turn = step.turn == len(self.episode.task.follow_ups)
        if self.settings.context == "full" and len(self.episode.steps) == 1 and not action.plan:
            action = step.action = _with_problem(action, f"Start with {PLAN_FORM}.")
        if not action.calls and action.answer is None:
            action = step.action = _with_problem(action, f"End with {MOVE_FORM}.")
        step.results = tuple(self.toolbox.call(call) for call in action.calls)
        if not (step.results and all(result.fault for result in step.results)):
            self.steps_left -= 1
        if action.answer is not None or self.family.single_turn or ends_in_prose:
            return self._answer(step) if is_last_turn else self._next_turn(step)

        reflects = bool(step.results) and self.settings.reflection in ("step", "both")
        self.due = Due.REFLECTION if reflects else Due.NOTHING
        lists_tools = all(call.name == FIND_TOOLS.name for call in action.calls)
        step.observation = self._context.after(action, step.results, self.steps_left, whole=lists_tools)
        if not self.steps_left:
            if rules.grades_at_limit and is_last_turn and self._graded and not self.episode.answered:
                step.turn_grade = self._grade(step)
            return Stop.STEP_LIMIT
        return Stop.LOOP if rules.stops_loops and _is_loop(self.episode.steps[-LOOP_LENGTH:]) else None

    def _grade(self, step: Step) -> dict[str, float]:
        grade = self.family.grade(step.action.answer or "") if self._graded else {}
        return {name: float(value) for name, value in grade.items()}

    def _next_turn(self, step: Step) -> Stop | None:
        """The user goes on whatever the grade, since stopping here would give the grade away."""
        step.turn_grade = self._grade(step)
        self.due, self.steps_left = Due.NOTHING, self.settings.max_steps
        question, tools = self.episode.asked.question, self.toolbox.next_turn()
        step.observation = self._context.follow_up(step.action, question, tools, self.steps_left)
        return None

    def _answer(self, step: Step) -> Stop | None:
        reviewed = bool(self.episode.answered)
        if self.episode.task.follow_ups:
            step.turn_grade = self._grade(step)
            step.grade = whole_grade(self.episode)
        else:
            step.grade = self._grade(step)
        if self.settings.reflection in ("final", "both") and not reviewed:
            self.due = Due.REVIEW
            step.observation = f"Review your answer: {REVIEW_FORM}"
            return None
        step.observation = "Done."
        return Stop.ANSWERED

    def _review(self, step: Step) -> Stop | None:
        """A review costs no step. Anything but "wrong" lets the answer stand."""
        action = step.action
        verdict = action.reflection.verdict if action.reflection else None
        if verdict not in REVIEW_VERDICTS or action.calls or action.answer is not None:
            step.action = _with_problem(action, f"A review is only {REVIEW_FORM}.")
        self.due = Due.NOTHING
        if verdict == "wrong" and self.steps_left:
            step.observation = f"Go on. Your next answer is final.\nSteps left: {self.steps_left}"
            return None
        step.observation = "Done."
        return Stop.ANSWERED


def _with_problem(action: Action, problem: str) -> Action:
    return replace(action, problems=(*action.problems, problem))


def _is_loop(steps: Sequence[Step]) -> bool:
    """Whether the steps all made the same calls and got the same results. Injected faults do not count."""
    return len(steps) == LOOP_LENGTH and all(
        step.results
        and not any(result.fault for result in step.results)
        and [(r.call, r.text) for r in step.results] == [(r.call, r.text) for r in steps[0].results]
        for step in steps
    )
