"""This module holds the Runtime whose device is the emulator."""

import ctypes
import threading
from functools import cache
from math import prod

import numpy as np

from roikernels._core.device import DeviceArray, Runtime
from tests.emulator import memory
from tests.emulator.build import KernelError, build_kernel, scheduler, source_lines
from tests.emulator.signature import pointers_of

# The limits of sm_75, the smallest card supported.
_MAX_GRID, _MAX_BLOCK, _MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_MAX_STATIC_SHARED, _MAX_SHARED, _MAX_PARAMETER_BYTES = 48 << 10, 64 << 10, 4096

_lock = threading.Lock()  # the scheduler runs one launch at a time


class _Region(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_size_t), ("end", ctypes.c_size_t), ("writable", ctypes.c_bool))


class _Request(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("parameters", ctypes.c_void_p),
        ("regions", ctypes.POINTER(_Region)),
        ("region_count", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("reverse", ctypes.c_bool),
        ("flush_subnormals", ctypes.c_bool),
        ("requested_bytes", ctypes.c_uint64),
        ("fault_offset", ctypes.c_size_t),
        ("fault", ctypes.c_char * 512),
    )


class _Loaded:
    def __init__(self, kernel, twin, arch):
        library = ctypes.CDLL(build_kernel(kernel, twin, arch))
        self.entry = (ctypes.c_size_t * 4).in_dll(library, "emulated_entry")
        self.static_shared = self.entry[3] - self.entry[2]
        pointers = pointers_of(twin)
        is_input = (ctypes.c_bool * len(pointers)).in_dll(library, "emulated_inputs")
        self.pointers = [(p.offset, const) for p, const in zip(pointers, is_input, strict=True)]

    def regions(self, parameters):
        """Return all that a kernel may touch: its parameters and the arrays they point into."""
        address, extents = ctypes.addressof(parameters), memory.live_extents()
        found = [(address, address + ctypes.sizeof(parameters), False)]
        for offset, is_input in self.pointers:
            if pointer := ctypes.c_size_t.from_address(address + offset).value:
                for extent in memory.extents_at(pointer, extents):
                    found.append((extent.begin, extent.end, extent.writable and not is_input))
                    found += [other[:3] for other in extent.indirect]
        unique = dict.fromkeys(found)
        return (_Region * len(unique))(*unique)


_load = cache(_Loaded)


def broken_limit(launch, static_shared, parameter_bytes):
    """Return why an sm_75 would refuse a launch, or None."""
    for name, sizes, limit in ("grid", launch.grid, _MAX_GRID), ("block", launch.block, _MAX_BLOCK):
        if not all(1 <= size <= most for size, most in zip(sizes, limit, strict=True)):
            return f"the {name} {sizes} is not between 1 and {limit}"
    for what, amount, most in (
        ("threads in a block", prod(launch.block), _MAX_THREADS),
        ("bytes of static shared memory", static_shared, _MAX_STATIC_SHARED),
        ("bytes of shared memory", static_shared + launch.shared_bytes, _MAX_SHARED),
        ("bytes of parameters", parameter_bytes, _MAX_PARAMETER_BYTES),
    ):
        if not 0 <= amount <= most:
            return f"{amount} {what} exceed the limit of {most}"
    return None


class EmulatedRuntime(Runtime):
    """Runs each launch at once on the CPU. The `owner` of its arrays is a NumPy array."""

    def __init__(self, device=0):
        self.device = device
        self.reverse = False
        self.arch = 90
        self.traffic = None  # a list, to note each launch and the bytes that its threads request

    def wrap(self, array, writable=False):
        """View a NumPy array, in place, as GPU memory."""
        if not (array.dtype.isnative and array.flags.aligned):  # no GPU array is like that
            array = array.astype(array.dtype.newbyteorder("="))
        memory.register(array, writable)
        return DeviceArray(array.ctypes.data, array.shape, array.strides, array.dtype, self, array)

    def empty(self, shape, dtype, strides=None):
        return self.wrap(memory.poisoned(shape, np.dtype(dtype), strides), writable=True)

    def upload(self, host):
        if not host.flags.c_contiguous:
            raise KernelError("upload takes C-contiguous arrays only")
        array = memory.poisoned(host.shape, host.dtype)
        array[...] = host
        memory.register(array, True, memory.extents_named_in(host))
        return DeviceArray(array.ctypes.data, array.shape, array.strides, array.dtype, self, array)

    def launch(self, launch, parameters):
        kernel, twin = launch.kernel, type(parameters)
        with _lock:
            loaded = _load(kernel, twin, self.arch)
            if cause := broken_limit(launch, loaded.static_shared, ctypes.sizeof(twin)):
                raise KernelError(f"{kernel.name}: {cause}\n{launch}")
            regions = loaded.regions(parameters)
            request = _Request(
                entry=ctypes.addressof(loaded.entry),
                parameters=ctypes.addressof(parameters),
                regions=regions,
                region_count=len(regions),
                shared_bytes=launch.shared_bytes,
                grid=launch.grid,
                block=launch.block,
                reverse=self.reverse,
                # A GPU flushes float32 alone, and x86 both widths or neither.
                flush_subnormals=not {"double", "float64"} & {v for _, v in kernel.defines},
            )
            scheduler().emulate_launch(ctypes.byref(request))
        if request.fault:
            offset = request.fault_offset
            lines = source_lines(kernel, twin, self.arch, offset) if offset else []
            where = "".join(f"\n  at {line}" for line in lines)
            raise KernelError(f"{kernel.name}: {request.fault.decode()}{where}\n{launch}")
        if self.traffic is not None:
            self.traffic.append((launch, request.requested_bytes))


RUNTIME = EmulatedRuntime()
