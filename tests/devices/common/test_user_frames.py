import contextlib
from pathlib import Path

import pytest

import tpusim
from tpusim.channels import faults
from tpusim.devices.common import walks
from tpusim.devices.common.user_frames import is_users, users_line

FLAX = "/venv/lib/site-packages/flax/linear.py"


@pytest.mark.parametrize(
    "file",
    ["train.py", "<stdin>", "/venv/site-packages/tpusim/scenarios/a.py", f"{Path(tpusim.__file__).parent}ple.py"],
)
def test_the_users_files(file):
    assert is_users(file)


@pytest.mark.parametrize(
    "file",
    [
        FLAX,
        r"C:\Python\Lib\dist-packages\jax\api.py",
        "/build/tensorflow/python/ops/math_ops.py",
        "/tmp/__autograph_generated_file1a.py",
        "<frozen runpy>",
        *(pytest.param(module.__file__, id=module.__name__) for module in (contextlib, tpusim, faults, walks)),
    ],
)
def test_other_files(file):
    assert not is_users(file)


def test_a_librarys_line_stands_in_only_where_the_user_has_none():
    frames = [(tpusim.__file__, 1), (FLAX, 2), (contextlib.__file__, 3), ("model.py", 4), ("train.py", 5)]
    assert users_line(frames) == "model.py:4"
    assert users_line(frames[:3]) == f"{FLAX}:2"
