"""Makes `mmcv._ext` when mmcv asks for it."""

from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from roikernels.torch.mmcv import (
    _attention,
    _convolution,
    _focal_loss,
    _oriented,
    _overlaps,
    _pooling,
    _windows,
)

EXTENSION = "mmcv._ext"
_PATCHES = {
    "mmcv.ops.diff_iou_rotated": _overlaps.patch,
    "mmcv.ops.multi_scale_deform_attn": _attention.patch,
}

SERVED: dict[str, Callable[..., Any]] = {
    name: getattr(family, name)
    for family in (_attention, _convolution, _focal_loss, _oriented, _overlaps, _pooling, _windows)
    for name in family.__all__
}
# mmcv's report of the environment asks for these.
SERVED["get_compiler_version"] = SERVED["get_compiling_cuda_version"] = lambda: "n/a (roikernels)"


def _unserved(name: str) -> Callable[..., Any]:
    """Return a function that raises, since mmcv checks on import that every name exists."""
    if name.startswith("_"):
        raise AttributeError(f"module {EXTENSION!r} has no attribute {name!r}")

    def refuse(*arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError(
            f"{EXTENSION}.{name} is not served by roikernels: this operator needs a compiled mmcv"
        )

    return refuse


class _PatchingLoader(SourceFileLoader):
    """Loads one of mmcv's Python modules, and patches it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _PATCHES[self.name](module)


class _Finder(Loader):
    """Finds and loads `mmcv._ext`, and gives the modules that we patch the loader above."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == EXTENSION:
            return ModuleSpec(name, self, origin="roikernels")
        spec = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(SERVED, __getattr__=_unserved)


FINDER = _Finder()
