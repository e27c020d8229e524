import os
from pathlib import Path

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.pop("REFLECTGYM_DATA", None)
# The test workers already share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left waiting for it."""
    items.sort(key=lambda item: item.path.name != "test_learning.py")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["REFLECTGYM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return REAL_DATA


@pytest.fixture(scope="session")
def hotpot_data(tmp_path_factory):
    from tests.helpers import write_hotpot

    return write_hotpot(tmp_path_factory.mktemp("data") / "hotpotqa")


@pytest.fixture
def hotpot(hotpot_data):
    """Makes HotpotQA on the fixture's dev split, whose first task asks where a film's director was born."""
    from reflectgym.envs import make_env

    return lambda **settings: make_env("hotpotqa", **{"data": hotpot_data, "split": "dev", **settings})
