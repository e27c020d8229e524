"""`print_results` has moved to `reflectgym.cli.results`."""

from reflectgym.cli.results import print_results

__all__ = ["print_results"]
