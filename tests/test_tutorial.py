"""The tutorial's notebook runs as it stands, in a kernel, and its model learns what the text says."""

import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import reflectgym

NOTEBOOK = Path(__file__).resolve().parents[1] / "docs/tutorial.ipynb"


def printed_by(notebook, code):
    (cell,) = (cell for cell in notebook.cells if cell.cell_type == "code" and code in cell.source)
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


@pytest.mark.slow
def test_the_notebook_trains_a_model_that_uses_the_tools(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    client = NotebookClient(notebook, timeout=None)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable  # whichever kernels the user has installed
    client.execute(cwd=str(tmp_path))

    runs = {
        name: reflectgym.load_run(tmp_path / "runs/tutorial" / name) for name in ("oracle", "grpo", "sft")
    }
    success = {name: stage["metrics"]["success"] for name, stage in runs["grpo"].results["stages"].items()}
    assert runs["oracle"].metrics["success"] == 1
    assert success["untrained"] == 0
    assert min(success["warm_start"], success["rl"]) >= 0.75
    assert runs["sft"].metrics["success"] == success["warm_start"]
    assert runs["grpo"].results["rewards"]["grounded"] > 0

    answer, *_, shelf = printed_by(notebook, "run.ask(").splitlines()[-1].split()
    assert answer == shelf
    assert "model.safetensors" in printed_by(notebook, "run.export(")
    table = printed_by(notebook, "reflectgym.compare(")
    assert "sft" in table and "grpo" in table
