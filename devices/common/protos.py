"""Message classes for our .proto files, loaded from the descriptor sets that tools/compile_protos.py writes."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, message_factory


@cache
def load_messages(descriptor_set: Path) -> SimpleNamespace:
    """The file's top-level messages by name. They live in a pool of their own, so TensorFlow's never clash."""
    files = descriptor_pb2.FileDescriptorSet.FromString(descriptor_set.read_bytes()).file
    classes = message_factory.GetMessages(files)
    return SimpleNamespace(**{name.rpartition(".")[2]: message for name, message in classes.items()})
