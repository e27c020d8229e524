"""`reflectgym evaluate`."""

from collections.abc import Sequence

from reflectgym.cli.results import print_results
from reflectgym.experiment.evaluating import evaluation_config, run_evaluation
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.launch import is_main_process


def run(arguments: Sequence[str]) -> None:
    folder = run_evaluation(evaluation_config(parse_arguments(arguments)))
    if is_main_process():
        print_results(folder.results(), folder)
