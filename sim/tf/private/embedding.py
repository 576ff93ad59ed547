"""What TensorFlow's embedding classes need of a TPU's runtime, beyond their ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

from tensorflow.python.tpu import tpu_embedding_v2_utils, tpu_strategy_util

from tpusim.support.patching import wrapping


@contextmanager
def serving_embeddings(on_initialize: Callable[[], None], on_shutdown: Callable[[], None]) -> Iterator[None]:
    """The two hear of changes to the TPU system, which end its tables."""

    def telling(listener: Callable[[], None], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        listener()
        return result

    def describe(original: Callable[..., None], optimizer: Any, parameters: Any) -> None:
        """TensorFlow gives an enum field a bool, which newer releases of protobuf refuse."""
        optimizer = copy(optimizer)
        optimizer.low_dimensional_packing_status = int(optimizer.low_dimensional_packing_status)
        original(optimizer, parameters)

    with (
        wrapping(tpu_strategy_util, "initialize_tpu_system_impl", partial(telling, on_initialize)),
        wrapping(tpu_strategy_util, "shutdown_tpu_system_impl", partial(telling, on_shutdown)),
        wrapping(tpu_embedding_v2_utils._Optimizer, "_set_optimization_parameters", describe),
    ):
        yield
