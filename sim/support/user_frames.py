"""The part of a traceback that the user wrote."""

import sysconfig
import traceback
from pathlib import Path

from tpusim import channels, devices

_NOT_THE_USERS = (
    *(str(Path(module).parent) for module in (Path(__file__).parent, channels.__file__, devices.__file__)),
    sysconfig.get_path("stdlib"),
    "<frozen",
)
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]


def is_users(filename: str) -> bool:
    path = Path(filename)
    is_installed = filename.startswith(_NOT_THE_USERS) or not _PACKAGE_FOLDERS.isdisjoint(path.parts)
    return path.parent.name == "scenarios" or not is_installed
