"""Finds which kernels a public call launches, from shapes alone."""

import numpy as np

import roikernels
from roikernels._core.device import DeviceArray, Runtime
from roikernels._core.layout import dense_strides


class Recorder(Runtime):
    """This Runtime allocates nothing and runs nothing."""

    device = 0

    def __init__(self):
        self.launches = []

    def empty(self, shape, dtype, strides):
        array = DeviceArray((1 + len(self.launches)) << 40, shape, strides, dtype, self, None)
        array.owner = array
        return array

    def upload(self, host):
        return self.empty(host.shape, host.dtype, host.strides)

    def launch(self, launch, parameters):
        self.launches.append(launch)

    def array(self, shape, dtype, channels_last=False):
        dtype = np.dtype(dtype)
        return self.empty(shape, dtype, dense_strides(shape, dtype.itemsize, channels_last))


def launches_of(name, x, dtype, channels_last=False, wrt=("x",), **arguments):
    """Return the forward and the backward launches. `x`, `boxes` and `offsets` are shapes."""
    recorder = Recorder()
    maps = [recorder.array(s, dtype, channels_last) for s in (x if isinstance(x, list) else [x])]
    x = maps if isinstance(x, list) else maps[0]
    for key in {"boxes", "offsets"} & arguments.keys():
        arguments[key] = recorder.array(arguments[key], np.float32)
    result = getattr(roikernels, name)(x, **arguments)
    forward, recorder.launches = recorder.launches, []
    if arguments.pop("return_indices", False):
        arguments["indices"] = result[1]
    if wrt:
        output = result[0] if isinstance(result, tuple) else result
        getattr(roikernels, f"{name}_backward")(output, x, **arguments, wrt=wrt)
    return forward, recorder.launches
