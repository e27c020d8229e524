"""An environment served through OpenEnv. Only `environment` and `server` need that library."""
