"""This puts two pretend GPUs under real CuPy, whose compiler, pools, streams and launcher run.

Work waits in its stream until something synchronises, and then runs in the emulator, so a wrong
stream or a buffer freed too early gives a wrong result. CuPy's own kernels and cuBLAS do not
run, so matrix products take our plain kernel.

    pytest -p tests.cuda.stub_driver -m gpu ...   rehearses GPU tests
    stub_driver.install(drop_launches=True)       leaves only the host's cost; needs no g++

It replaces CuPy's lowest wrappers, so it must be installed before CuPy is imported.
"""

import ctypes
import itertools
import re
import sys
from collections import defaultdict, deque
from functools import partial

import numpy as np

from roikernels._core.device import Launch
from tests.emulator import RUNTIME, memory
from tests.emulator.signature import pointers_of

_NOT_READY, _DEVICE_TO_HOST = 600, 2
_COMPUTE_CAPABILITY_MAJOR, _MAX_DYNAMIC_SHARED = 75, 8

driver = None  # once installed


class Driver:
    """Each method in camel case stands for CuPy's wrapper of that name."""

    def __init__(self):
        self.device = 0
        self.launches = []  # (Launch, device, stream)
        self.waits = []  # the calls that would have made the host wait for a GPU
        self.faults = []  # an exception cannot pass through CuPy's C code
        self.expected = None  # the Launch under way, and the type of its parameters
        self.handles = itertools.count(1000)
        self.queues = defaultdict(deque)
        self.allocations, self.functions, self.events, self.graphs = {}, {}, {}, {}
        self.modules, self.shared_limits, self.captures = {}, {}, {}

    def queue(self, stream):
        return self.queues[stream if stream > 2 else -self.device]  # 0 to 2 are default streams

    def submit(self, stream, work):
        self.captures.get(stream, self.queue(stream)).append(work)

    def drain(self, queue):
        while queue:
            queue.popleft()()

    def wait(self, call, queue):
        self.waits.append(call)
        self.drain(queue)

    def new_handle(self, *_):
        return next(self.handles)

    def ignore(self, *_):
        return None

    # Devices

    def getDevice(self):
        return self.device

    def setDevice(self, device):
        self.device = device

    def getDeviceCount(self):
        return 2

    def deviceGetAttribute(self, attribute, device):
        return 9 if attribute == _COMPUTE_CAPABILITY_MAJOR else 0

    def deviceSynchronize(self):
        for queue in list(self.queues.values()):
            self.wait("deviceSynchronize", queue)

    # Memory

    def allocate(self, size, device):
        block = memory.poisoned((size,), np.dtype(np.uint8))
        self.allocations[block.ctypes.data] = block, device
        return block

    def owner_of(self, pointer):
        """Return a device's number, "pinned", or None for other host memory."""
        for begin, (block, owner) in self.allocations.copy().items():
            if begin <= pointer < begin + block.size:
                return owner
        return None

    def malloc(self, size):
        return RUNTIME.wrap(self.allocate(size, self.device), writable=True).pointer

    def unbacked(self, size):
        """Return an address with no memory behind it, for when nothing runs."""
        return self.new_handle() << 36

    def hostAlloc(self, size, flags):
        return self.allocate(size, "pinned").ctypes.data

    def pointerGetMemoryType(self, pointer):
        return {None: 0, "pinned": 1}.get(self.owner_of(pointer), 2)

    def memcpyAsync(self, target, source, size, kind, stream):
        self.submit(stream, partial(ctypes.memmove, target, source, size))
        if kind == _DEVICE_TO_HOST or self.owner_of(source) is None:
            self.wait("a copy to the host or from pageable memory", self.queue(stream))

    def memcpy(self, target, source, size, kind):
        self.wait("memcpy", self.queue(0))
        ctypes.memmove(target, source, size)

    def memsetAsync(self, target, byte, size, stream):
        self.submit(stream, partial(ctypes.memset, target, byte, size))

    # Streams, events and graphs

    def streamSynchronize(self, stream):
        self.wait("streamSynchronize", self.queue(stream))

    def eventRecord(self, event, stream):
        self.events[event] = self.queue(stream)
        self.submit(stream, partial(self.events.pop, event, None))

    def eventQuery(self, event):
        return _NOT_READY if event in self.events else 0

    def streamWaitEvent(self, stream, event, *flags):
        def catch_up():
            while self.events.get(event):
                self.events[event].popleft()()

        self.submit(stream, catch_up)

    def streamIsCapturing(self, stream):
        return stream in self.captures

    def streamBeginCapture(self, stream, *mode):
        self.captures[stream] = []

    def streamEndCapture(self, stream):
        self.graphs[graph := self.new_handle()] = self.captures.pop(stream)
        return graph

    def graphInstantiate(self, graph):
        return graph

    def graphLaunch(self, graph, stream):
        self.queue(stream).extend(self.graphs[graph])

    # Kernels

    def moduleLoadData(self, cubin):
        self.modules[module := self.new_handle()] = cubin, self.device
        return module

    def moduleGetFunction(self, module, name):
        cubin, device = self.modules[module]
        assert f".text.{name}\0".encode() in cubin, f"the module has no {name}"
        self.functions[function := self.new_handle()] = name, device
        return function

    def funcGetAttribute(self, attribute, function):
        assert attribute == _MAX_DYNAMIC_SHARED
        return self.shared_limits.get(function, 48 << 10)

    def funcSetAttribute(self, function, attribute, value):
        assert attribute == _MAX_DYNAMIC_SHARED
        self.shared_limits[function] = value

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra):
        planned, twin = self.expected
        kernel = planned.kernel
        assert self.functions[function] == (kernel.name, self.device)
        assert shared <= self.funcGetAttribute(_MAX_DYNAMIC_SHARED, function), "no opt-in"
        passed = ctypes.string_at(
            ctypes.c_size_t.from_address(arguments).value, ctypes.sizeof(twin)
        )
        for member in pointers_of(twin):
            pointer = ctypes.c_size_t.from_buffer_copy(passed, member.offset).value
            assert self.owner_of(pointer) in (None, self.device), f"{member.path} is elsewhere"
        launch = Launch(kernel, (gx, gy, gz), (bx, by, bz), shared)
        assert launch == planned
        self.launches.append((launch, self.device, stream))
        self.submit(stream, partial(RUNTIME.launch, launch, twin.from_buffer_copy(passed)))

    _ensure_context = free = freeHost = moduleUnload = ignore
    streamDestroy = eventDestroy = graphDestroy = graphExecDestroy = ignore
    streamCreate = streamCreateWithFlags = streamCreateWithPriority = new_handle
    eventCreate = eventCreateWithFlags = new_handle


_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
    "unsigned int": ctypes.c_uint,
    "int": ctypes.c_int,
}


def _replace(module, name, function):
    """Cython modules call each other through capsules, which they read when first imported."""
    capsule = module.__pyx_capi__[name]
    result, parameters = re.search(r'"(.+?) ?\((.*)\)"', repr(capsule)).groups()
    declared = itertools.takewhile(_C_TYPES.__contains__, parameters.split(", "))
    prototype = ctypes.PYFUNCTYPE(_C_TYPES[result], *[_C_TYPES[text] for text in declared])
    callback = prototype(function)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # CuPy still calls it during shutdown
    pointer = ctypes.cast(callback, ctypes.c_void_p)
    ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), pointer)
    setattr(module, name, function)


def _noting_faults(method):
    def call(*arguments, **options):
        try:
            return method(*arguments)
        except Exception as error:
            driver.faults.append(error)
            return 0

    return call


def install(drop_launches=False):
    """Put the stub under CuPy. The cost of its Python callbacks counts in any timing."""
    global driver
    assert "cupy" not in sys.modules, "CuPy has already bound the real driver"
    from cupy_backends.cuda.api import driver as driver_api
    from cupy_backends.cuda.api import runtime as runtime_api

    from roikernels._cuda.cupy_runtime import CupyRuntime

    driver = Driver()
    if drop_launches:
        driver.launchKernel = driver.submit = driver.eventRecord = driver.ignore
        driver.malloc = driver.unbacked
    for module in driver_api, runtime_api:
        for name in set(module.__pyx_capi__) & set(vars(Driver)):
            method = getattr(driver, name)
            _replace(module, name, method if drop_launches else _noting_faults(method))

    def prepared(self, launch, parameters, real=CupyRuntime._prepared):
        function, call, *arguments = real(self, launch, parameters)

        def noted(all_threads, passed, shared, threads, stream):
            shape = launch._replace(grid=(all_threads // threads, 1, 1), shared_bytes=shared)
            driver.expected = shape, type(parameters)  # which the driver cannot know
            call(all_threads, passed, shared, threads, stream)

        return function, noted, *arguments

    driver.multiply, CupyRuntime.multiply = CupyRuntime.multiply, None
    if not drop_launches:
        CupyRuntime._prepared = prepared
    return driver


def pytest_configure():
    install()


def pytest_runtest_teardown():
    driver.deviceSynchronize()
    faults, driver.faults = driver.faults, []
    if faults:
        raise faults[0]
