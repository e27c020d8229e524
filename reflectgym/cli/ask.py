"""`reflectgym ask`: one episode of a trained policy, on a question of your own."""

import sys
from collections.abc import Sequence
from pathlib import Path

from reflectgym.errors import InputError, ReflectGymError
from reflectgym.experiment.asking import LoadedRun
from reflectgym.experiment.keys import parse_arguments
from reflectgym.storage.run_folder import RunFolder


def run(arguments: Sequence[str]) -> None:
    if len(arguments) < 2:
        raise InputError('Write: reflectgym ask RUN "question" [key=value ...]')
    path, question, *settings = arguments
    episode = LoadedRun.load(RunFolder.open(Path(path).expanduser()), parse_arguments(settings)).ask(question)
    # The answer alone goes to standard output, so that a script can read it.
    print(episode.transcript(), end="\n\n", file=sys.stderr)
    if episode.answer is None:
        raise ReflectGymError(f"The policy gave no answer. It stopped with {episode.stop}.")
    print(episode.answer)
