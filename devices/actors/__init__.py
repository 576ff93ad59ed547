"""Cores and hosts as Ray actors, and host 0's handle on them."""

import os
from importlib import import_module


def _import_ray() -> None:
    """Importing Ray sets a variable, which the user's code and its child processes would then see."""
    name = "RAY_CLIENT_MODE"
    before = os.environ.get(name)
    import_module("ray")
    if before is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = before


_import_ray()
