"""Unmodified JAX programs on the simulated slice. docs/jax.md describes it."""

from contextlib import AbstractContextManager

import jax
import jaxlib.version

from tpusim.channels.faults import InputError
from tpusim.devices.executors.jaxlib_client import TESTED_VERSIONS
from tpusim.runtime.session import Session


def attach(session: Session) -> AbstractContextManager[None]:
    """Make the session's slice JAX's default backend. No backend starts until JAX asks for one."""
    for package in (jax.version, jaxlib.version):
        if not TESTED_VERSIONS[0] <= package.__version_info__ < TESTED_VERSIONS[1]:
            first, beyond = (".".join(map(str, version)) for version in TESTED_VERSIONS)
            raise InputError(
                f"tpusim relies on JAX's internals, and is tested with jax and jaxlib >={first},<{beyond}, but "
                f"{package.__name__.partition('.')[0]} is {package.__version__}. Install tpusim with its `jax` extra."
            )
    from tpusim.frontends.jax.backend import Backend

    return Backend(session).installed()
