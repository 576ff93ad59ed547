"""Whether TensorFlow is installed. It is imported only once an op needs its lowering or its kernel."""

from importlib.util import find_spec

INSTALL_EXTRA = "install the `tensorflow` extra (pip install 'tpusim[tensorflow]')"


def is_available() -> bool:
    return find_spec("tensorflow") is not None
