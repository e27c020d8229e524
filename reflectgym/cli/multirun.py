"""`-m`: Hydra's multirun, with any of its launchers. Hydra expands the values, and each job is a run."""

import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import count, product
from pathlib import Path

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig

from reflectgym.errors import InputError
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.sweeps.jobs import Job, pending, run_for_launcher, run_name
from reflectgym.masking import mask_settings

# Hydra can't hold both `algo` and `algo.beta`, so it is given flat keys.
_DOT = "__dot__"


def run(command: str, arguments: Sequence[str]) -> None:
    """Check a job for each combination of the swept values, and have Hydra's launcher run them."""
    own = [word for word in arguments if word.lstrip("+~").startswith(("hydra.", "hydra/"))]
    if bare := next((word for word in arguments if "=" not in word), None):
        raise InputError(f"Write settings as key=value, such as seed=0,1,2, and not as {bare}.")
    given = dict(word.lstrip("+").split("=", 1) for word in arguments if word not in own)
    out = Path(given.pop("out", f"runs/{datetime.now():%Y%m%d-%H%M%S}-multirun")).expanduser().resolve()
    parser = OverridesParser.create()
    try:
        swept = [key for key, text in given.items() if parser.parse_override(f"k={text}").is_sweep_override()]
    except HydraException as error:
        raise InputError(f"Hydra can't read a value. Put quotes around it. {error}") from error
    # Hydra writes down the swept values, and a launcher all of them.
    if secret := next((k for k in (given if own else swept) if mask_settings(given[k], k) != given[k]), None):
        raise InputError(f"{secret}= spells out a secret, which Hydra would save. Write $NAME in its place.")
    hydra_folder = next(path for n in count(1) if not (path := out / f".hydra-{n}").exists())
    # A value that is not swept skips Hydra, and so stays exactly as it was written.
    fixed = [f"{key}={_unquoted(text)}" for key, text in given.items() if key not in swept]
    working_folder = Path.cwd()

    def job_of(varied: Mapping[str, str]) -> Job:
        words = [*fixed, *(f"{key}={value}" for key, value in varied.items())]
        return Job(command, parse_arguments(words), out / run_name(varied))

    @hydra.main(config_path=None, version_base="1.3")
    def launch(values: DictConfig) -> None:
        varied = {str(key).replace(_DOT, "."): str(value) for key, value in values.items()}
        run_for_launcher(job_of(varied), working_folder)

    choices = [_values(parser, given[key]) for key in swept]
    jobs = [job_of(dict(zip(swept, values, strict=True))) for values in product(*choices)]
    if any("hydra/launcher" in word for word in own):
        # The runs may go to machines with another profile, so only they can tell what is finished.
        for job in jobs:
            job.config()
    elif jobs:
        pending(jobs)
    overrides = [f"+{key.replace('.', _DOT)}={given[key]}" for key in swept]
    before = sys.argv
    sys.argv = [command, "--multirun", f"hydra.sweep.dir='{hydra_folder}'", *own, *overrides]
    try:
        launch()
    finally:
        sys.argv = before


def _values(parser: OverridesParser, text: str) -> list[str]:
    """The values of a swept key, as a job will get them. It is empty where only Hydra can work them out."""
    override = parser.parse_override(f"k={text}")
    if "${" in text or not (override.is_choice_sweep() or override.is_range_sweep()):
        return []
    return [str(parser.parse_override(f"k={one}").value()) for one in override.sweep_string_iterator()]


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
