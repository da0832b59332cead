"""This writes C++ that exports a kernel, and compiles only if its ctypes twin is right."""

import ctypes
from functools import cache
from typing import NamedTuple

_KINDS = {"P": "p", "?": "b"} | dict.fromkeys("fd", "f")
_KINDS |= dict.fromkeys("bhilq", "i") | dict.fromkeys("BHILQ", "u")


class Member(NamedTuple):
    path: str  # as C++ spells it, such as "p.maps[2].data"
    offset: int
    type: type


def _members(twin, path="p", offset=0):
    yield Member(path, offset, twin)
    if issubclass(twin, ctypes.Array):
        for i in range(twin._length_):
            step = ctypes.sizeof(twin._type_)
            yield from _members(twin._type_, f"{path}[{i}]", offset + i * step)
    elif issubclass(twin, ctypes.Structure):
        for name, field_type in _fields(twin):
            yield from _members(field_type, f"{path}.{name}", offset + getattr(twin, name).offset)


def _fields(twin):
    return [field for base in reversed(twin.__mro__) for field in vars(base).get("_fields_", ())]


@cache
def pointers_of(twin):
    return [member for member in _members(twin) if member.type is ctypes.c_void_p]


def _assertions(member):
    path, offset, twin = member

    def require(condition, claim):
        return f'static_assert({condition}, "wrong argument type: in Python {path} {claim}");'

    yield require(f"sizeof({path}) == {ctypes.sizeof(twin)}", f"has {ctypes.sizeof(twin)} bytes")
    if path != "p":
        yield require(f"__builtin_offsetof(Twin, {path[2:]}) == {offset}", f"is at byte {offset}")
    if issubclass(twin, ctypes.Structure):
        # A field that only C++ has can hide in the padding, but not from a structured binding.
        if "_fields_" not in vars(twin.__base__):
            yield f"{{ auto& [{', '.join(f'_{name}' for name, _ in twin._fields_)}] = {path}; }}"
    elif not issubclass(twin, ctypes.Array):
        kind = _KINDS[twin._type_]
        yield require(f"has_kind<decltype(value_of({path}))>('{kind}')", f"is a {twin.__name__}")


def epilogue(name, twin):
    """Return the text that follows the kernel `name`, whose parameters Python sees as `twin`."""
    checked = [
        member for member in _members(twin) if member.path.count("[") == member.path.count("[0]")
    ]
    assertions = "\n".join(line for member in checked for line in _assertions(member))
    constness = "".join(
        f"kPointsToConst<decltype(value_of(p{pointer.path[1:]}))>, "
        for pointer in pointers_of(twin)
    )
    return f"""
#line 1 "the parameters of {name}"
namespace emulator {{
using Twin = decltype(parameters_of(::{name}));
extern Twin p;
inline void compare_with_python() {{
{assertions}
}}
__attribute__((flatten)) static void run(const void* parameters) {{
  ::{name}(*static_cast<const Twin*>(parameters));
}}
#define EXPORTED extern "C" __attribute__((externally_visible)) const
EXPORTED Entry emulated_entry = {{run, __ehdr_start, shared_begin, shared_end}};
EXPORTED bool emulated_inputs[] = {{{constness}false}};
}}
"""
