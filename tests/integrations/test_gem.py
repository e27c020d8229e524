import gymnasium as gym
import pytest

from reflectgym import InputError, ServiceError
from tests.integrations.cases import ANSWER, Notes, call, case, each_env, each_outage, run_example, snippet

gem = pytest.importorskip("gem")

from gem.envs import registration  # noqa: E402
from gem.wrappers.observation_wrapper import ObservationWrapper  # noqa: E402

from reflectgym.integrations.gem import register  # noqa: E402


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registration, "ENV_REGISTRY", {})


@each_env
def test_it_plays_as_gymnasium_does(name, tmp_path):
    env, episodes = case(name, tmp_path)
    register("ours", env)
    made = gem.make("ours")
    assert isinstance(made, gem.Env)
    for one in episodes:
        assert made.reset(task_id=one.task_id) == made.reset(one.seed) == one.start
        assert [made.step(action) for action in one.actions] == one.outcomes


@pytest.mark.parametrize("async_mode", [False, True])
def test_the_copies_in_a_vector_keep_their_own_state(async_mode):
    register("notes", Notes())
    envs = gem.make_vec(["notes"] * 8, async_mode=async_mode)
    envs.reset()
    envs.step([call("note", text=f"a{n}") for n in range(8)])
    observations, *_ = envs.step([call("note", text=f"b{n}") for n in range(8)])
    assert [text.splitlines()[0] for text in observations] == [f"Result: a{n} b{n}" for n in range(8)]


def test_a_vectors_seed_gives_each_copy_its_own_series_of_tasks():
    made = gym.make("reflectgym/ToolWorld-v0", train_tasks=200)
    made.reset(seed=99)  # an episode of the user's own changes nothing
    register("world", made.unwrapped)
    envs = gem.make_vec(["world"] * 3, seed=5)
    series = list(zip(*(envs.reset()[0] for _ in range(3)), strict=True))
    assert series == [(made.reset(seed=seed)[0], made.reset()[0], made.reset()[0]) for seed in (5, 6, 7)]


def test_gems_wrappers_take_it():
    register("notes", Notes())
    wrapped = ObservationWrapper(gem.make("notes"), include_chat_template=False)
    prompt, _ = wrapped.reset(0)
    assert wrapped.step(action := call("note", text="one"))[0].startswith(f"{prompt}{action}\nResult: one")


@each_outage
def test_an_outage_raises_and_ends_the_episode(rewards, action):
    register("notes", Notes(rewards=rewards))
    made = gem.make("notes")
    made.reset()
    with pytest.raises(ServiceError):
        made.step(action)
    with pytest.raises(gym.error.ResetNeeded):
        made.step(ANSWER)
    made.reset()
    assert made.step(call("note", text="again"))[0].startswith("Result: again\n")


def test_gymnasiums_wrappers_are_refused_and_not_dropped():
    with pytest.raises(InputError, match="make_env"):
        register("wrapped", gym.make("reflectgym/ToolWorld-v0", train_tasks=5))


def test_the_example_runs(monkeypatch, capsys):
    run_example("gem_vector.py", monkeypatch)
    assert int(capsys.readouterr().out.split()[-1]) >= 8


def test_the_snippet_runs():
    exec(snippet("import gem"), names := {})
    assert len(names["observations"]) == 8
