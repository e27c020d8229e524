"""Our environments in other trainers. Each adapter imports its own library, so this imports none."""
