"""`reflectgym rescore`."""

from collections.abc import Sequence

from reflectgym.cli.arguments import paths_and_settings
from reflectgym.errors import InputError
from reflectgym.evaluation.report.cells import markdown_table
from reflectgym.evaluation.reward_versions import rewards_version
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.rescoring import rescore
from reflectgym.settings import read_value
from reflectgym.storage.run_folder import RunFolder


def run(arguments: Sequence[str]) -> None:
    paths, words = paths_and_settings(arguments)
    given = parse_arguments(words)
    out, agreed = given.pop("out", None), read_value(bool, given.pop("trust", False), "trust")
    if len(paths) != 1 or not all(key.startswith("rewards.") for key in given):
        raise InputError("Write: reflectgym rescore RUN [rewards.NAME.weight=W ...] [out=DIR]")
    source = RunFolder.open(paths[0].resolve())
    folder = rescore(source, given, out, agreed)
    columns = {"Before": source.results(), "After": folder.results()}
    old, new = (rewards_version(results["protocol"]) for results in columns.values())
    if old != new:
        del columns["Before"]
        print(f"The run had version {old} of the rewards, whose returns don't compare with version {new}'s.")
    parts = [{**one["rewards"], "return": one["mean_return"]} for one in columns.values()]
    cells = [[name, *("" if p.get(name) is None else f"{p[name]:.4f}" for p in parts)] for name in parts[-1]]
    print(markdown_table([["Mean part", *columns], *cells]))
    print(f"Results: {folder.path / 'results.json'}")
