"""The `reflectgym` command. It imports only the command that is run."""

import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from reflectgym.algorithms import RL_ALGORITHMS
from reflectgym.cli.memory import keep_freed_memory
from reflectgym.cli.stopping import STOPPED, naming_a_full_disk, stopping_cleanly
from reflectgym.errors import InputError, ReflectGymError, did_you_mean
from reflectgym.masking import mask_message
from reflectgym.registry import ENVIRONMENTS

COMMANDS = (
    "train",
    "evaluate",
    "ask",
    "export",
    "config",
    "doctor",
    "play",
    "serve",
    "tools",
    "sweep",
    "compare",
    "report",
    "rescore",
    "table",
    "pairs",
)
USAGE = f"""Usage: reflectgym COMMAND [key=value ...]

  train     env=NAME [model=NAME_OR_DIR|tiny] [seed=0] [out=DIR] [train.steps=N] [warmup.episodes=N]
            env=NAME algo=autoact|fireact [algo.teacher=NAME|endpoint]
            algo=retriever data=DIR [out=DIR]
  evaluate  run=DIR [env.data=PATH] [eval.limit=N|all] [eval.split=NAME] [out=DIR]
            env=NAME policy=oracle|random|local|cot|react|reflexion|rewoo|chameleon|bolaa
            env=NAME policy=endpoint endpoint.url=URL endpoint.model=NAME
            task=retrieval data=DIR retriever=bm25|dense|fused [retriever.model=DIR]
  ask       RUN "question" [eval.checkpoint=best]
  export    RUN [out=DIR]
  config    [train|evaluate] [key=value ...]
  doctor    [the settings of train]
  play      env=NAME | run=DIR [task_id=ID] [seed=0]
  serve     env=NAME [serve.port=8000] [serve.split=train] [serve.max_sessions=256]
  tools     FILE [format=jsonl] [query="..."]
  sweep     FILE out=DIR [jobs=N] [count=N] [key=value ...]      or: train -m seed=0,1,2 ...
  compare   DIR [DIR ...] [out=DIR] [metric=NAME] [against=METHOD] [x=episodes|tokens|time]
  report    RUN | DIR [DIR ...] [out=FILE.html]
  rescore   RUN rewards.NAME.weight=W [out=DIR]
  table     methods|ablations env=NAME out=DIR [model=NAME] [algo.teacher=NAME]
  pairs     RUN RUN [out=DIR] [limit=N]

Environments: {", ".join(ENVIRONMENTS)}, or package.module:Class
Algorithms: {", ".join(RL_ALGORITHMS)};
  distill, sft, rft, autoact, fireact, retriever, or file.py:Class
Common settings: env.data=PATH  env.reflection=step|final|both|off  env.context=compact|full
  env.faults.rate=0.3  rewards.NAME.weight=W  rewards.NAME.function=package.module:function
  out=DIR resume=true  name=LABEL  profile=auto|cpu|gpu  wandb.mode=auto|offline|disabled
reflectgym config lists them all. REFLECTGYM_DEBUG=1 shows tracebacks and the libraries' warnings."""

QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_SILENT": "true",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. An error that the user can mend ends it with one line, and status 2."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if {"-h", "--help"} & {command, *rest}:
        print(USAGE)
        return
    sys.excepthook = _print_masked
    debug = bool(os.environ.get("REFLECTGYM_DEBUG"))
    try:
        if command not in COMMANDS:
            raise InputError(f"There is no command {command}.{did_you_mean(command, COMMANDS)} See --help.")
        with warnings.catch_warnings(), stopping_cleanly(), naming_a_full_disk():
            if not debug:
                warnings.simplefilter("ignore")
                os.environ.update({**QUIET, **os.environ})
            keep_freed_memory()
            if command in ("train", "evaluate") and (flags := {"-m", "--multirun"} & set(rest)):
                settings = [word for word in rest if word not in flags]
                importlib.import_module("reflectgym.cli.multirun").run(command, settings)
            else:
                importlib.import_module(f"reflectgym.cli.{command}").run(rest)
    except ReflectGymError as error:
        if debug:
            raise
        print(f"Error: {mask_message(str(error))}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        raise SystemExit(STOPPED) from None


def _print_masked(_: type[BaseException], error: BaseException, __: object) -> None:
    """A traceback goes into the logs of sweeps and clusters."""
    print(mask_message("".join(traceback.format_exception(error))), end="", file=sys.stderr)
