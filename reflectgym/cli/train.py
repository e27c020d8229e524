"""`reflectgym train`."""

from collections.abc import Sequence

from reflectgym.cli.results import print_results
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.launch import is_main_process
from reflectgym.experiment.training import run_training, training_config


def run(arguments: Sequence[str]) -> None:
    folder = run_training(training_config(parse_arguments(arguments)))
    if is_main_process():
        print_results(folder.results(), folder)
