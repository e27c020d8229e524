"""Finding an algorithm's class by its name, and checking one of the user's own."""

import inspect
from dataclasses import MISSING, fields
from difflib import get_close_matches
from types import FunctionType
from typing import ClassVar, get_origin, get_type_hints

from reflectgym.algorithms import builtin
from reflectgym.algorithms.base import GRPO
from reflectgym.algorithms.distill import Distill
from reflectgym.algorithms.igpo import IGPO
from reflectgym.algorithms.ppo import PPO
from reflectgym.algorithms.tree_grpo import TreeGRPO
from reflectgym.errors import InputError
from reflectgym.plugins import load_attribute
from reflectgym.settings import as_json, key_of

ALGORITHMS: dict[str, type[GRPO]] = {
    kind.name: kind
    for kind in (
        *(GRPO, builtin.DrGRPO, builtin.DAPO, builtin.GSPO, builtin.CISPO, builtin.RLOO, builtin.ReinforcePP),
        *(
            builtin.GDPO,
            builtin.GiGPO,
            builtin.TurnGRPO,
            PPO,
            TreeGRPO,
            IGPO,
            Distill,
            builtin.RFT,
            builtin.SFT,
        ),
    )
}
"""Every built-in algorithm's class, by its name."""

RL_ALGORITHMS = tuple(name for name in ALGORITHMS if name not in ("distill", "rft", "sft"))
"""The names of those that learn from the rewards, with no teacher and no imitation."""

HOOKS = ("setup", "next_tasks", "rollout", "advantages", "loss")


def is_built_in(algo: GRPO) -> bool:
    """Whether the algorithm's class is one of ours."""
    return type(algo) in ALGORITHMS.values()


def label_of(algo: GRPO) -> str:
    """What results call an algorithm. A class of the user's never passes for the one that it extends."""
    kind = type(algo)
    is_own = "name" in vars(kind) and kind.name not in ALGORITHMS
    if is_built_in(algo) or is_own:
        return kind.name
    return f"{kind.__name__} (own)" if kind.__name__ in ALGORITHMS else kind.__name__


def own_algorithm(reference: str) -> type[GRPO]:
    """Load `file.py:Class`, and refuse the mistakes that would make it train as its base class does."""
    kind = load_attribute(reference)
    if not (isinstance(kind, type) and issubclass(kind, GRPO)):
        raise InputError(f"algo={reference} must be a subclass of reflectgym.algorithms.GRPO.")
    for own in kind.__mro__:
        if own not in ALGORITHMS.values() and own not in GRPO.__mro__:
            _check_fields(own, kind)
            _check_methods(own, kind)
    return kind


def _check_fields(own: type, kind: type[GRPO]) -> None:
    name, settings = own.__name__, {one.name: one for one in fields(kind)}
    try:
        hints = get_type_hints(own)
    except NameError as error:
        raise InputError(f"The type of a setting of {name} can't be read: {error}.") from error
    annotated = [
        key for key in inspect.get_annotations(own) if (get_origin(hints[key]) or hints[key]) is not ClassVar
    ]
    if annotated and "__dataclass_fields__" not in vars(own):
        raise InputError(f"Put @dataclass above {name}, so that {annotated[0]} becomes a setting.")
    for key in vars(own):
        if key in settings and key not in annotated and key != "name":
            raise InputError(f"{name}.{key} would be ignored. Give it a type, as in {key}: float = ….")
    for one in map(settings.__getitem__, annotated):
        try:
            as_json(one.default_factory() if one.default_factory is not MISSING else one.default)
        except ValueError as error:
            raise InputError(
                f"algo.{key_of(one.name)} of {name} can't be saved as a setting. Make it in setup() instead."
            ) from error


def _check_methods(own: type, kind: type[GRPO]) -> None:
    name = own.__name__
    for hook in vars(own).keys() & set(HOOKS):
        wanted = list(inspect.signature(getattr(GRPO, hook)).parameters)
        try:
            if inspect.iscoroutinefunction(getattr(own, hook)):
                raise TypeError("it is async")
            inspect.signature(getattr(object.__new__(kind), hook)).bind(*wanted[1:])
        except (TypeError, ValueError) as error:
            hint = " The default of algo.loss is the field loss_." * (hook == "loss")
            raise InputError(
                f"{name}.{hook} must be def {hook}({', '.join(wanted)}): {error}.{hint}"
            ) from error
    methods = [one for base in kind.__mro__ for one in vars(base).values() if isinstance(one, FunctionType)]
    used = {word for method in methods for word in _names_in(method.__code__)}
    for key, value in vars(own).items():
        if isinstance(value, FunctionType) and key not in used and not hasattr(super(own, own), key):
            unchanged = [hook for hook in HOOKS if hook not in vars(own)]
            near = [hook for hook in unchanged if hook.rstrip("s") in key] or get_close_matches(
                key, unchanged
            )
            if near and not key.startswith("_"):
                raise InputError(f"Nothing calls {name}.{key}. Did you mean {near[0]}?")


def _names_in(code: object) -> set[str]:
    inner = (_names_in(constant) for constant in getattr(code, "co_consts", ()))
    return set(getattr(code, "co_names", ())).union(*inner)
