"""An algorithm while it runs: calling its hooks, checking what they return, and keeping its state."""

import copy
import io
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import set_seed

from reflectgym.algorithms import GRPO, Batch, History, LossBatch, Sampler
from reflectgym.algorithms.batch import Part
from reflectgym.algorithms.registry import is_built_in
from reflectgym.episode import Task
from reflectgym.errors import InputError, ReflectGymError
from reflectgym.inference import ranks
from reflectgym.io.cache import stable_number
from reflectgym.masking import mask_message
from reflectgym.policies import Rollout
from reflectgym.policies.local import LocalPolicy

Loader = Callable[[str], LocalPolicy]
_MADE_BY_SETUP = (nn.Module, LocalPolicy, type, FunctionType, BuiltinFunctionType, MethodType, partial)


class Hooks:
    """A private copy of an algorithm, set up for one run. It is also the `Setup` that the copy is given."""

    def __init__(
        self,
        algo: GRPO,
        policy: LocalPolicy,
        tasks: Sequence[Task],
        group_size: int,
        seed: int,
        loader: Loader | None = None,
    ) -> None:
        self.algo, self.tasks, self.group_size = copy.deepcopy(algo), tasks, group_size
        self.hidden_size: int = policy.model.get_output_embeddings().weight.shape[1]
        self._policy, self._loader, self._seed = policy, loader, seed
        self._by_id = {task.id: task for task in tasks}
        self._parts: list[nn.Module] = []
        self._optimisers: list[torch.optim.Optimizer] = []
        self.reseed("setup")
        with self._calling("setup"):
            self.algo.setup(self)
        trained = {id(weight) for part in self._parts for weight in part.parameters()}
        for name, value in vars(self.algo).items():
            weights = value.parameters() if isinstance(value, nn.Module) else [value]
            if any(getattr(one, "requires_grad", False) and id(one) not in trained for one in weights):
                raise InputError(
                    f"{self._name}.{name} would never be trained. Pass a module through run.trainable(), "
                    "or freeze it with requires_grad_(False)."
                )

    @property
    def has_own_loss(self) -> bool:
        """Whether the loss may need more than the log-probabilities of the episodes with an advantage."""
        return type(self.algo).loss is not GRPO.loss

    def trainable(self, module: Part, learning_rate: float) -> Part:
        self._parts.append(module.to(self._policy.model.device))
        self._optimisers.append(torch.optim.AdamW(module.parameters(), learning_rate, weight_decay=0))
        return module

    def load_policy(self, name: str) -> LocalPolicy:
        if self._loader is None:
            raise InputError(f"{self._name} loads {name}, and this training was given no way to load it.")
        other = self._loader(name)
        if other.chat.tokenizer.get_vocab() != self._policy.chat.tokenizer.get_vocab():
            raise InputError(
                f"{name} has another tokenizer than the policy, so it can't score the policy's tokens. "
                "Choose a model of the same family. For model=tiny, choose a run with the same env settings."
            )
        other.model.requires_grad_(False)
        return other

    def reseed(self, place: object) -> None:
        """Seed the global generators alike on every rank, so that a hook may draw from them."""
        set_seed(stable_number(self._seed, "hooks", place) % 2**32)

    def next_tasks(self, history: History) -> list[Task]:
        with self._calling("next_tasks"):
            tasks = list(self.algo.next_tasks(history))
            if len(tasks) != history.count:
                raise _Wrong(f"must return history.count={history.count} tasks, and returned {len(tasks)}")
            # Any other task might be one that the run is scored on.
            if not all(self._by_id.get(getattr(task, "id", "")) is task for task in tasks):
                raise _Wrong("must return tasks of history.tasks")
        return tasks

    def rollout(self, tasks: Sequence[Task], sampler: Sampler) -> list[list[Rollout]]:
        with self._calling("rollout"):
            groups = list(self.algo.rollout(tasks, sampler))
            if len(groups) != len(tasks) or not all(isinstance(group, list | tuple) for group in groups):
                raise _Wrong(f"must return a list of rollouts for each of the {len(tasks)} tasks")
            if any(len(group) > self.group_size for group in groups):
                raise _Wrong(f"returned a group of over train.group_size={self.group_size} episodes")
            if not sampler.played or not all(isinstance(one, Rollout) for group in groups for one in group):
                raise _Wrong("must play with the sampler, and return its rollouts")
            asked = {task.id for task in tasks}
            if not all(one.episode.task.id in asked for one in sampler.played):
                raise _Wrong("may play only the tasks that it is given")
        return [list(group) for group in groups]

    @torch.no_grad()
    def advantages(self, batch: Batch) -> Tensor:
        with self._calling("advantages"):
            returned = self.algo.advantages(batch)
            try:
                advantages = batch.per_token(returned)
            except (TypeError, ValueError) as error:
                raise _Wrong(f"must return a number for each episode, step or token. {error}") from error
            if not advantages.isfinite().all():
                raise _Wrong("returned numbers that are not finite. A group's returns may all be equal")
            for name, rows in batch.extras.items():
                if not isinstance(rows, Tensor) or rows.shape[:1] != batch.mask.shape[:1]:
                    raise _Wrong(f"must give batch.extras[{name!r}] a tensor with a row for each episode")
        return advantages

    def loss(self, batch: LossBatch, counts: bool = True) -> Tensor:
        """What the algorithm logs of a batch that doesn't count is dropped."""
        logged = list(vars(self.algo).get("_logged", ()))
        with self._calling("loss"):
            loss = self.algo.loss(batch)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
                raise _Wrong(f"must return a tensor of one number, such as batch.mean(…), and not {got}")
            if not loss.requires_grad:
                raise _Wrong("returned a loss with no gradient. Compute it from batch.logprobs")
            # A built-in loss can only overflow, and then that update is skipped.
            if not is_built_in(self.algo) and not loss.isfinite():
                raise _Wrong(f"is {loss.item()} at step {batch.step}, and must be finite")
        if not counts:
            vars(self.algo)["_logged"] = logged
        return loss.reshape(()) * counts

    def take_logs(self) -> list[tuple[str, float]]:
        """What the algorithm has logged on any rank since the last call."""
        return ranks.gathered(vars(self.algo).pop("_logged", []))

    def update_parts(self, max_norm: float) -> None:
        """Take an optimiser step for each trainable part, on the mean of the ranks' gradients."""
        for part, optimiser in zip(self._parts, self._optimisers, strict=True):
            weights = [weight for weight in part.parameters() if weight.requires_grad]
            for weight in weights if ranks.count() > 1 else ():
                weight.grad = ranks.mean(torch.zeros_like(weight) if weight.grad is None else weight.grad)
            if nn.utils.clip_grad_norm_(weights, max_norm or torch.inf).isfinite():
                optimiser.step()
            optimiser.zero_grad()

    def state(self) -> dict[str, Any]:
        """The algorithm's attributes and parts, in a form that loads without running any code."""
        attributes, weights = {}, {id(weight) for part in self._modules() for weight in part.parameters()}
        for name, value in vars(self.algo).items():
            # A part's weights are restored in place, so that its optimiser goes on holding them.
            if name.startswith("_") or isinstance(value, _MADE_BY_SETUP) or id(value) in weights:
                continue
            try:
                if _holds_any(value, weights):
                    raise TypeError("it holds trained weights")
                if type(value) not in (str, int, float, bool, type(None)):
                    unpacked(packed(value))
            except (pickle.PickleError, AttributeError, TypeError) as error:
                raise InputError(
                    f"{self._name}.{name} can't be saved for a resume. Use numbers, text, tensors, and plain "
                    "lists, tuples, sets and dicts of those. "
                    "If setup() can make it again, start its name with _."
                ) from error
            attributes[name] = value
        holders = [*self._modules(), *self._optimisers]
        return {"attributes": attributes, "holders": [one.state_dict() for one in holders]}

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from what `state` returned."""
        vars(self.algo).update(state["attributes"])
        for holder, saved in zip([*self._modules(), *self._optimisers], state["holders"], strict=True):
            holder.load_state_dict(saved)

    def _modules(self) -> list[Any]:
        held = (one for name, one in vars(self.algo).items() if isinstance(one, nn.Module) and name[0] != "_")
        return list(dict.fromkeys([*self._parts, *held]))

    @property
    def _name(self) -> str:
        return type(self.algo).__name__

    @contextmanager
    def _calling(self, hook: str) -> Iterator[None]:
        try:
            yield
        except _Wrong as error:
            raise InputError(f"{self._name}.{hook} {error}.") from error
        except (ReflectGymError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            home = getattr(getattr(getattr(self.algo, hook), "__code__", None), "co_filename", "")
            lines = [one.lineno for one in traceback.extract_tb(error.__traceback__) if one.filename == home]
            where = f", at line {lines[-1]} of {home}" if lines else ""
            cause = mask_message(f"{type(error).__name__}: {error}")
            raise InputError(f"{self._name}.{hook} raised {cause}{where}.") from error


class _Wrong(Exception):
    """A hook returned what it must not. The message follows the hook's name."""


def _holds_any(value: Any, ids: set[int]) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return id(value) in ids or any(_holds_any(one, ids) for one in inside)


def packed(value: Any) -> bytes:
    """Serialise plain values and tensors."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def unpacked(data: bytes) -> Any:
    """The reverse of `packed`. It runs no code, since the data may come from someone else's run."""
    return torch.load(io.BytesIO(data), weights_only=True)
