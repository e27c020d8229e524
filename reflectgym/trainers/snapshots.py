"""A training phase's weights and optimiser, saved as it goes in one file that is replaced whole."""

import json
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reflectgym.errors import InputError
from reflectgym.inference import ranks
from reflectgym.io.files import replacing
from reflectgym.progress import note
from reflectgym.storage.saves import ResumeFolder

SAVING_SHARE = 0.02  # the most of the training time that saving may take
_OPTIMISER, _STATE = "optimiser/", "state/"


@dataclass(frozen=True)
class Snapshot:
    """The saved state of a training phase."""

    step: int  # how many updates the optimiser has made
    is_final: bool
    notes: dict[str, Any]
    tensors: dict[str, Tensor]

    @property
    def state(self) -> bytes:
        """What else the phase saved."""
        if _STATE not in self.tensors:
            raise InputError(
                "An earlier release began this run's RL, so it can't go on. Choose another out=."
            )
        return self.tensors[_STATE].numpy().tobytes()

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy the saved values into these tensors, by name."""
        for name, tensor in tensors.items():
            tensor.copy_(ranks.placed_like(tensor, self.tensors[name]))

    def restore_optimiser(self, optimiser: Optimizer, schedule: LRScheduler) -> None:
        """Restore the optimiser's state, and advance its schedule to the saved step."""
        parameters = _parameters(optimiser)
        for key, value in self.tensors.items():
            if key.startswith(_OPTIMISER):
                _, index, name = key.split("/")
                weight = parameters[int(index)]
                placed = ranks.placed_like(weight, value) if value.dim() else value.to(weight.device)
                optimiser.state[weight][name] = placed
        # Torch warns of a schedule that steps before its optimiser.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(self.step):
                schedule.step()


class Snapshots:
    """Reads and writes one phase's snapshot. The first rank keeps the file, and all must make each call."""

    def __init__(self, saves: ResumeFolder, phase: str) -> None:
        self._path, self._next_save = saves.path(f"{phase}.safetensors"), 0.0
        self.last: Snapshot | None = ranks.from_first(self._read() if self._path.exists() else None)
        if self.last and not self.last.is_final:
            note(f"Going on with {phase.replace('_', ' ')} after update {self.last.step}.")

    def offer(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        optimiser: Optimizer,
        notes: dict[str, Any],
        final: bool,
        state: Callable[[], bytes] | None = None,
    ) -> None:
        """Save, unless the last save was too short a while ago. A phase with a `state` can be extended."""
        if not ranks.from_first(final or time.monotonic() >= self._next_save):
            return
        started, everything = time.monotonic(), dict(tensors)
        for index, weight in enumerate([] if final and not state else _parameters(optimiser)):
            own = optimiser.state.get(weight, {})
            everything |= {f"{_OPTIMISER}{index}/{name}": value for name, value in own.items()}
        if state:
            everything[_STATE] = torch.frombuffer(bytearray(state()), dtype=torch.uint8)
        whole = {
            name: ranks.whole(tensor.detach()).to("cpu", copy=True).contiguous()
            for name, tensor in everything.items()
        }
        if ranks.index() == 0:
            with replacing(self._path) as draft:
                save_file(whole, draft, {"place": json.dumps([step, final, notes])})
        self._next_save = started + (time.monotonic() - started) / SAVING_SHARE

    def _read(self) -> Snapshot:
        try:
            with safe_open(self._path, "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                step, final, notes = json.loads(file.metadata()["place"])
                return Snapshot(step, final, notes, tensors)
        except SafetensorError as error:
            raise InputError(f"{self._path} is damaged ({error}). Delete it to redo that phase.") from error


def _parameters(optimiser: Optimizer) -> list[Tensor]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]
