"""These functions check scalar options, and short sequences of them."""

import math
import numbers
import operator
import reprlib
from collections.abc import Sequence
from typing import Any

from roikernels._core.geometry import Size
from roikernels._cuda.replay.symbols import Symbol
from roikernels._inputs import limits

_LONGEST_ARRAY = 1024  # No option has more numbers, so a longer array is refused unread.
_LONGEST_AXIS = 2**62
_HOST_DEVICES = (1, 3)  # These are DLPack's codes for CPU and pinned memory.


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if abs(x) < 2**128 else f"an integer of {x.bit_length()} bits"


_brief = _Brief()
_brief.maxlevel, _brief.maxother, _brief.maxlist, _brief.maxtuple = 2, 80, 6, 6
shown = _brief.repr  # This shortens a value of any size for a message.


def listed(value: Any, name: str) -> Any:
    """Turn a host array or tensor into lists of numbers, and return any other value as it is."""
    if isinstance(value, (int, float, tuple, list)) or not hasattr(value, "tolist"):
        return value
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _HOST_DEVICES:
        raise TypeError(f"{name} must be in host memory, since reading a GPU's would wait for it")
    if math.prod([n or 1 for n in getattr(value, "shape", ())]) > _LONGEST_ARRAY:
        raise ValueError(f"{name} must be a few numbers, got shape {tuple(value.shape)}")
    return value.tolist()


def is_sequence(value: Any) -> bool:
    """Say whether a value that `listed` returned is a sequence."""
    return isinstance(value, (tuple, list, range))


def unwrapped(value: Any, name: str) -> Any:
    """Return what `listed` does, except that an array with one element gives that element."""
    is_single = hasattr(value, "tolist") and math.prod(getattr(value, "shape", (0,))) == 1
    value = listed(value, name)
    while is_single and isinstance(value, list):
        value = value[0]
    return value


def _is_integer(value: Any) -> bool:
    """Say whether a value is an integer. A bool is not, since it is usually a misplaced flag."""
    return hasattr(value, "__index__") and not isinstance(value, bool)


def integer(value: Any, name: str, least: float, most: float) -> int:
    """Check an integer from `least` to `most`."""
    if type(value) is not int:
        value = unwrapped(value, name)
        if not _is_integer(value):
            raise TypeError(f"{name} must be an integer, got {shown(value)}")
        value = operator.index(value)
    if not least <= value <= most:
        bounds = f"at most {most}" if value > most else f"at least {least}"
        raise ValueError(f"{name} must be {bounds}, got {shown(value)}")
    return int(value)


def extent(value: Any, name: str) -> int:
    """Check the length of an axis, which a traced call may leave as a symbol."""
    is_free = type(value) is Symbol and 0 <= value <= _LONGEST_AXIS
    return value if is_free else integer(value, name, 0, _LONGEST_AXIS)


def per_axis(value: Any, name: str, rank: int, least: int, most: float) -> tuple[int, ...]:
    """Check one integer or `rank` of them, and return one for each spatial axis."""
    if type(value) is int or not is_sequence(value := unwrapped(value, name)):
        return (integer(value, name, least, most),) * rank
    if len(value) not in (1, rank):
        raise ValueError(
            f"{name} must be an integer or {rank} of them, one per spatial axis, got {shown(value)}"
        )
    return tuple([integer(item, name, least, most) for item in value]) * (rank // len(value))


def size(value: Any, name: str = "output_size", least: int = 1) -> Size:
    """Check the size of an RoI operator's output, and return it as (height, width)."""
    if type(value) is int and least <= value <= limits.OUTPUT_SIDE:
        return value, value
    height, width = per_axis(value, name, 2, least, limits.OUTPUT_SIDE)
    return height, width


def finite(value: Any, name: str) -> float:
    value = unwrapped(value, name)
    if _is_integer(value):
        value = operator.index(value)
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {shown(value)}")
    if (isinstance(value, int) and value.bit_length() > 1023) or not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {shown(value)}")
    return float(value)


def positive(value: Any, name: str = "spatial_scale") -> float:
    if type(value) is float and 0 < value < math.inf:
        return value
    number = finite(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {shown(value)}")
    return number


def flag(value: Any, name: str) -> bool:
    if value is True or value is False:
        return value
    value = unwrapped(value, name)
    if hasattr(value, "__index__") and operator.index(value) in (0, 1):
        return bool(operator.index(value))
    raise TypeError(f"{name} must be True or False, got {shown(value)}")


def choice(value: Any, name: str, allowed: Sequence[str]) -> str:
    """Return the one of the lower-case `allowed` that `value` spells, in any letter case."""
    if not isinstance(value, str) or value.lower() not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, got {shown(value)}")
    return value.lower()


def sampling_ratio(value: Any) -> int:
    """Check the samples per bin and axis, and return 0 if they are adaptive."""
    return max(integer(value, "sampling_ratio", -math.inf, limits.SAMPLES), 0)


def channel_axis(value: Any) -> int:
    if type(value) is not int and _is_integer(value := unwrapped(value, "channel_axis")):
        value = operator.index(value)
    if type(value) is not int or value not in (1, -1):
        raise ValueError(
            f"channel_axis must be 1 (channels first) or -1 (channels last), got {shown(value)}"
        )
    return value


def gradient_names(wrt: Any, allowed: Sequence[str]) -> list[str]:
    """Check `wrt`, and return its names as a list."""
    if not isinstance(wrt, tuple):
        return [choice(wrt, "wrt", allowed)]
    return [choice(name, "wrt", allowed) for name in wrt]
