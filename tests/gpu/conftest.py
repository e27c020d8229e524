"""These tests run on the device that `make test-gpu` names, and are skipped otherwise."""

import os

import pytest


@pytest.fixture(autouse=True)
def device():
    if not (name := os.environ.get("REFLECTGYM_TEST_DEVICE")):
        pytest.skip("make test-gpu runs it")
    return name


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("a CPU can't rehearse it")
    return device
