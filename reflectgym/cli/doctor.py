"""`reflectgym doctor`: whether this machine can run a training, and what to change if it can't."""

from collections.abc import Sequence

from reflectgym.experiment.doctor.run import examine
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.training import training_config
from reflectgym.masking import mask_message


def run(arguments: Sequence[str]) -> None:
    problems = 0
    for finding in examine(training_config(parse_arguments(arguments))):
        line = f"{finding.level:8} {finding.topic:10} {finding.text}. {finding.remedy}"
        print(mask_message(line.rstrip()), flush=True)
        problems += finding.level == "problem"
    if problems:
        raise SystemExit(1)
