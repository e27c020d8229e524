"""From settings to a finished run. The command line and the Python API both call this."""
