"""`reflectgym serve`: offer an environment to other trainers, through OpenEnv."""

from collections.abc import Sequence

from reflectgym.envs import ToolEnv
from reflectgym.experiment.builders import build_env
from reflectgym.experiment.config import Config
from reflectgym.experiment.keys import parse_arguments
from reflectgym.experiment.layers import load_config
from reflectgym.experiment.unread import Job, refuse_unread
from reflectgym.integrations.openenv.settings import ServeSettings
from reflectgym.plugins import import_extra
from reflectgym.settings import read_settings


def run(arguments: Sequence[str]) -> None:
    """Serve until the command is stopped."""
    config, settings = read_arguments(arguments)
    import_extra("openenv.core.env_server", "openenv")
    from reflectgym.integrations.openenv.server import address_of, build_server, listen

    # The port comes first, since loading the data may take minutes.
    with listen(settings) as listener:
        server = build_server(env := served_env(config, settings.split), settings)
        print(
            f"Serving {len(env.tasks):,} {env.split} tasks of {env.name} at {address_of(listener)}\n"
            f"Limits: {settings.max_sessions:,} sessions, {settings.idle_seconds:g} idle seconds, "
            f"{settings.max_message_bytes:,} bytes a message",
            flush=True,
        )
        server.run(sockets=[listener])


def read_arguments(arguments: Sequence[str]) -> tuple[Config, ServeSettings]:
    """Split the settings into the environment's and the server's."""
    given = parse_arguments(arguments)
    own = {key.removeprefix("serve."): given.pop(key) for key in list(given) if key.startswith("serve.")}
    settings = read_settings(ServeSettings, own, "serve")
    # With no model, no budget changes the environment, which so has the defaults of `gymnasium.make`.
    config = load_config({"profile": "cpu", "policy.name": "oracle", **given}, command="evaluate")
    refuse_unread(config, given, Job.SERVING)
    return config, settings


def served_env(config: Config, split: str) -> ToolEnv:
    """As in training, a single file of tasks has its validation part held out."""
    if hasattr(config.env, "hold_out") and "env.hold_out" not in config.given:
        config.env.hold_out = split in ("train", "validation")
    return build_env(config, split)
