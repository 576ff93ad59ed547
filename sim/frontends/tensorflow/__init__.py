"""Unmodified TensorFlow programs on the simulated slice. Importing this package imports TensorFlow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from tpusim.channels.findings import Finding
from tpusim.frontends.tensorflow.calls import Calls
from tpusim.frontends.tensorflow.placement import Placement
from tpusim.frontends.tensorflow.resources import Resources
from tpusim.frontends.tensorflow.sessions import running_sessions
from tpusim.frontends.tensorflow.system import naming_devices, standing_in
from tpusim.runtime.session import Session
from tpusim.runtime.threads.turns import Terms
from tpusim.tf import private
from tpusim.tf.host.from_tensorflow.kernels import Kernels
from tpusim.tf.host.state import HostState
from tpusim.tf.host.tpu_system import TpuSystem
from tpusim.tf.private import datasets, eager
from tpusim.tf.private.embedding import serving_embeddings


@contextmanager
def attach(session: Session, *, every_function: bool = False) -> Iterator[None]:
    """Inside the block TensorFlow finds the slice, and functions that hold a TPU cluster run on it.

    With `every_function`, so do those that hold none.
    """
    session.state(HostState).tensorflow_kernels = Kernels(session.machine.heap, session.settings.seed, is_shared=True)
    resources, placement = Resources(session.machine.heap), Placement(session)
    calls = Calls(session, resources, placement, every_function)
    session.state(HostState).turns, system = calls.turns, session.state(TpuSystem)

    def in_turn(change: Callable[[], None]) -> None:
        with calls.on_the_slice(Terms(is_step=False)):
            change()

    with (
        ExitStack() as at_exit,
        private.seeded(session.settings.seed),
        # Several slices are refused only once they are given work, since JAX programs import TensorFlow for their data.
        standing_in(replace(session.tpu, num_slices=1)),
        serving_embeddings(partial(in_turn, system.initialize), partial(in_turn, system.shut_down)),
        placement.installed(),
        private.without_autotuning(),
        private.watching_clusters(calls.strings.note),
        private.watching_traces(calls.retraces.note),
        private.relaxing_mixed_shapes(partial(_note_mixed_shapes, session)),
        calls.callbacks.installed(),
        running_sessions(session, calls),
        datasets.calling_back_from_datasets(calls.takes_stage, calls.check_stage),
        eager.intercepting_calls(calls.choose),
        eager.intercepting_ops(resources.use, calls.needs_a_core),
        naming_devices(session),  # Last, so that it sees the results of what the others run.
    ):
        at_exit.callback(resources.give_back)
        with calls.turns.installed():  # It ends first, so that no thread is left in a call.
            yield


def _note_mixed_shapes(session: Session) -> None:
    session.machine.ledger.note(
        Finding(
            "mixed_static_shapes",
            f"At {private.calling_line()}, a step is traced with a size that is static on some replicas and None on "
            "others, as Keras leaves it for a short last batch. That works here, but on a real TPU this version of "
            "TensorFlow raises a TypeError while it pads the inputs.",
            remedy="batch with drop_remainder=True.",
            places=[private.calling_line()],
        )
    )
