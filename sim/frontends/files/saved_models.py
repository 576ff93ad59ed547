"""Running one signature of a SavedModel. TensorFlow loads it, and its function runs as a graph does."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpusim.channels.faults import InputError
from tpusim.devices.hardware.chips import suggestion
from tpusim.devices.hlo.types import Array
from tpusim.runtime.session import Session
from tpusim.tf import extra
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.inputs import conform

_FILES = ("saved_model.pb", "saved_model.pbtxt")
_DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class SavedModelJob:
    folder: Path
    signature: str | None
    inputs: Mapping[str, Array]
    steps: int = 1

    def checked(self) -> "SavedModelJob":
        if not any((self.folder / name).is_file() for name in _FILES):
            raise InputError(f"{self.folder} is a folder, but not a SavedModel: it holds no {_FILES[0]}.")
        if not extra.is_available():
            raise InputError(f"{self.folder} is a SavedModel. To run one, {extra.INSTALL_EXTRA}.")
        return self


def run_job(session: Session, job: SavedModelJob) -> dict[str, Array]:
    """The last step's outputs, by the signature's names."""
    from tpusim.frontends.tensorflow import attach
    from tpusim.tf.host.from_tensorflow.tensors import array_of, tensor_of
    from tpusim.tf.lowering.from_tensorflow.shapes import shape_of
    from tpusim.tf.private import load_saved_model

    model = load_saved_model(job.folder)
    function = _choose(model.signatures, job.signature)
    specs = function.structured_input_signature[1]
    if unknown := [name for name in job.inputs if name not in specs]:
        raise InputError(f"The signature has no input '{unknown[0]}'. It takes: {', '.join(sorted(specs)) or 'none'}.")
    inputs = {}
    for name, spec in sorted(specs.items()):
        dtype, shape = DType(spec.dtype.as_datatype_enum), shape_of(spec.shape)
        if name not in job.inputs:
            raise InputError(f"No value was given for '{name}' ({dtype}{shape}). Pass it with the inputs.")
        inputs[name] = tensor_of(conform(name, job.inputs[name], dtype.numpy, shape), dtype)
    session.steps = job.steps
    with attach(session, every_function=True):
        for session.step in range(1, job.steps + 1):
            outputs = function(**inputs)
    return {name: array_of(each, DType(each.dtype.as_datatype_enum)).copy() for name, each in sorted(outputs.items())}


def _choose(signatures: Mapping[str, Any], wanted: str | None) -> Any:
    names = sorted(signatures)
    name = wanted or (names[0] if len(names) == 1 else _DEFAULT_SIGNATURE)
    if name not in names:
        known = f"It has: {', '.join(names)}." if names else "It has none: save it with `signatures=`."
        raise InputError(f"The SavedModel has no signature '{name}'.{suggestion(name, names)} {known}")
    return signatures[name]
