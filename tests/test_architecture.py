"""What the import contracts in setup.cfg can't see."""

import dataclasses
import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

import reflectgym

ENVIRONMENT = """
import gymnasium, reflectgym
env = gymnasium.make("reflectgym/ToolWorld-v0", tools=30, retriever="bm25").unwrapped
assert "find_tools" in env.reset(seed=0)[0]
env.step("<answer>Nobody</answer>")
"""
ORACLE = """
from reflectgym.cli.main import main
main(["evaluate", "env=toolworld", "env.tools=30", "policy=oracle", "profile=cpu", "eval.limit=2", "out=run"])
"""


def test_no_modules_import_each_other_in_a_circle():
    """The contracts compare siblings, and so miss a circle through a package's own `__init__.py`."""
    graph = grimp.build_graph("reflectgym", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["reflectgym.envs.loop.env"], "The linked folders are missing from the graph."
    # These are named only for type checkers.
    imports["reflectgym"] -= {
        "reflectgym.experiment.api",
        "reflectgym.policies.endpoint.judge",
        "reflectgym.rewards.calling",
    }
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


@pytest.mark.parametrize("program", [ENVIRONMENT, ORACLE], ids=["environment", "oracle"])
def test_what_needs_no_model_imports_no_torch(program, tmp_path):
    check = "import sys; assert 'torch' not in sys.modules, 'torch was imported'"
    done = subprocess.run(
        [sys.executable, "-c", program + check], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", reflectgym.__all__)
def test_every_public_name_has_a_docstring(name):
    public = getattr(reflectgym, name)
    assert public.__doc__ and public.__doc__.strip()
    # A dataclass that has none is given its signature as one.
    assert not (dataclasses.is_dataclass(public) and public.__doc__.startswith(f"{name}("))
