"""Stands in for mmcv's compiled extension, so that the `mmcv-lite` package has operators.

Call `install` before anything imports `mmcv.ops`, or start a script with
``python -m roikernels.torch.mmcv script.py``.
"""

import collections
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from multiprocessing import spawn
from typing import Any

from roikernels.torch.mmcv._importing import EXTENSION, FINDER

__all__ = ["install"]


def install() -> None:
    """Supply `mmcv._ext` in this process, and in those that `multiprocessing` starts from it.

    It imports nothing of mmcv, and calling it again does nothing. It also restores the name
    `collections.Sequence`, which Python 3.10 removed and mmrotate imports.

    Raises
    ------
    ModuleNotFoundError
        If there is no mmcv.
    RuntimeError
        If another `mmcv._ext` has been imported.
    """
    loaded = sys.modules.get(EXTENSION)
    if loaded is not None and getattr(loaded, "__loader__", None) is not FINDER:
        raise RuntimeError(
            f"mmcv's compiled extension is already imported, as {loaded!r}: call install() before "
            "anything imports mmcv.ops, mmdet or mmrotate, or start the script with "
            "python -m roikernels.torch.mmcv"
        )
    if "mmcv" not in sys.modules and find_spec("mmcv") is None:
        raise ModuleNotFoundError(
            "install() needs mmcv's Python half: pip install mmcv-lite==2.1.0", name="mmcv"
        )
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
        vars(collections).setdefault("Sequence", Sequence)
        _install_in_children()


class _Call:
    """Calls a function where it is unpickled."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> Any:
        return self.call


def _install_in_children() -> None:
    """Make spawned children call `install` before they import the main script, and so mmcv.

    The first thing that a child unpickles is its preparation data, so the call goes there.
    """
    get_data = spawn.get_preparation_data

    def get_data_and_install(name: str) -> dict[str, Any]:
        data = get_data(name)
        find_this_package = _Call(spawn.prepare, {"sys_path": data["sys_path"]})
        return data | {__name__: (find_this_package, _Call(install))}

    spawn.get_preparation_data = get_data_and_install
