"""This module reads a kernel's parameter struct from its CUDA source and builds a ctypes twin.

It relies on the layout that clang-format gives: a struct's fields are the lines of its body that
are indented once and have no initialiser. The emulator compares each twin with g++'s own layout.
"""

import ctypes
import re
from functools import cache
from math import prod
from typing import Any

from roikernels._cuda.compiler import source_of

_SCALARS: dict[str, Any] = {
    name: getattr(ctypes, f"c_{name}")
    for name in ("int32", "int64", "uint32", "uint64", "float", "double")
}
# The groups are the type, any star, and the names, as in `const Real* maps[MAX_LEVELS], out;`.
_DECLARATION = re.compile(r"^  (?:const )?(\w+)(?:<\w+>)?(\*?) ([^(=;\n]+);", re.MULTILINE)


@cache
def parameters_of(file: str, kernel: str) -> type[ctypes.Structure]:
    """Return the ctypes twin of the one argument of a kernel in a file of kernels_cu."""
    source = source_of(file)
    return _twin(source, _first(source, rf"{kernel}\(const (\w+) p\)"))


def _twin(source: str, struct: str) -> type[ctypes.Structure]:
    fields = []
    body = _first(source, rf"(?s)\nstruct {struct} {{(.*?)\n}};")
    for c_type, star, names in _DECLARATION.findall(body):
        item = ctypes.c_void_p if star else _SCALARS.get(c_type) or _twin(source, c_type)
        for name, length in re.findall(r"(\w+)(?:\[(.+?)\])?", names):
            fields.append((name, item * _array_length(source, length) if length else item))
    # Without empty slots, ctypes would accept a misspelt field and the kernel would never see it.
    return type(struct, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def _array_length(source: str, product: str) -> int:
    """Evaluate a product of numbers and named constants, such as `2 * MOST_LEVELS`."""
    factors = product.split(" * ")
    return prod(int(n if n.isdigit() else _first(source, rf"int {n} = (\d+)[,;]")) for n in factors)


def _first(source: str, pattern: str) -> str:
    if not (match := re.search(pattern, source)):
        raise LookupError(f"the kernel's source has nothing that matches {pattern!r}")
    return match[1]
