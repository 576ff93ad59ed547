"""Replacing this process's environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def set_environment(environment: Mapping[str, str]) -> None:
    """What stays the same is not touched, since other threads may be reading it."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})


@contextmanager
def environment_of(environment: Mapping[str, str]) -> Iterator[None]:
    original = dict(os.environ)
    set_environment(environment)
    try:
        yield
    finally:
        set_environment(original)
