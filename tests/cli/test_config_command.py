from pathlib import Path

from reflectgym.cli.main import main
from tests.cli.commands import refusal


def shown(capsys, *words):
    main(["config", *words])
    lines = (line.rpartition("  # ") for line in capsys.readouterr().out.splitlines())
    return {setting.strip(): layer for setting, _, layer in lines}


def test_each_setting_comes_with_the_layer_that_set_it(capsys):
    expected = {
        "train.learning_rate=1e-05": "budget small_hotpotqa",
        "train.group_size=4": "budget small",
        "policy.device=cpu": "profile cpu",
        "train.steps=7": "given",
        "train.temperature=1.0": "default",
        "algo.epsilon_high=0.28": "default",
        "env.hold_out=true": "train",
    }
    assert (
        expected.items() <= shown(capsys, "env=hotpotqa", "profile=cpu", "algo=dapo", "train.steps=7").items()
    )


def test_an_evaluation_shows_what_it_takes_from_the_run(capsys):
    stored = Path(__file__).parents[1] / "stored/format-1"
    found = shown(capsys, f"run={stored}", "env.max_steps=3")
    assert (found["model=tiny"], found["env.max_steps=3"]) == ("run", "given")


def test_it_refuses_what_the_command_would_and_shows_no_secret(capsys):
    assert "does nothing" in refusal(capsys, "config", "evaluate", "profile=cpu", "train.steps=3")
    found = shown(capsys, "profile=cpu", "env=custom", "env.tools=mcp:server --api-key Abc12345678")
    assert "--api-key ${REFLECTGYM_SECRET" in str(found) and "Abc12345678" not in str(found)
