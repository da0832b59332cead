"""Times one row on the GPU with each tuning constant halved and doubled.

    python -m tests.benchmarks.sweep ROW [--compile] [--rehearse]

A value is tried only where it changes a launch. Each line is printed as soon as it is known.
"""

import argparse
import ctypes
from contextlib import contextmanager, suppress
from importlib import import_module
from unittest.mock import patch

import numpy as np

from roikernels._cuda import tuning
from roikernels._cuda.compiler import load_function
from roikernels._cuda.cupy_runtime import CupyRuntime
from roikernels._cuda.launching import forget_plans
from roikernels._cuda.replay import forget_calls
from tests.benchmarks.cases import GPU_CASES, GPU_TARGETS, arrays_of
from tests.cuda import stub_driver
from tests.emulator.signature import pointers_of


def neighbours(value):
    """Return a number halved and doubled, or a tuple with that done to one item at a time."""
    if type(value) is tuple:
        return [
            (*value[:i], other, *value[i + 1 :])
            for i, item in enumerate(value)
            for other in neighbours(item)
        ]
    if type(value) in (int, float):
        return [other for other in (type(value)(value / 2), value * 2) if other]
    return []


def settings():
    """Yield every (engine's namespace, constant, other value) to try."""
    for engine in vars(tuning).values():
        if isinstance(engine, type) and engine is not tuning.runtime:
            for name, value in list(vars(engine).items()):
                if name.isupper():
                    yield from [(engine, name, other) for other in neighbours(value)]


def forget():
    forget_calls()
    forget_plans()


@contextmanager
def tuned(setting):
    forget()
    try:
        with patch.object(*setting):
            yield
    finally:
        forget()


def launches_of(call):
    """Return what a call would launch, with its pointers blanked. Nothing runs."""
    launches = []

    def record(runtime, launch, parameters):
        blanked = type(parameters).from_buffer_copy(parameters)
        for member in pointers_of(type(parameters)):
            ctypes.c_void_p.from_buffer(blanked, member.offset).value = None
        launches.append((launch, bytes(blanked)))

    forget_calls()  # a replay would not pass there
    with patch.object(CupyRuntime, "launch", record):
        call()
    return tuple(launches)


def trials(call, candidates):
    """Return the settings that change what `call` launches, each change once."""
    seen = {launches_of(call): None}
    for setting in candidates:
        # A plan may refuse a value, or divide by a quotient that has become zero.
        with tuned(setting), suppress(AssertionError, ArithmeticError, ValueError):
            seen.setdefault(launches_of(call), setting)
    return seen


def digest(result):
    """Return a stretch from the middle of each array, which is enough to show a broken plan."""
    cupy, parts = import_module("cupy"), []
    for array in arrays_of(result):
        start = array.size // 2
        memory = array.data + start * array.itemsize
        parts.append(cupy.ndarray(min(array.size - start, 1 << 18), array.dtype, memory).get())
    return np.concatenate(parts, dtype=np.float32)


def time_case(timing, side, case, calls, chosen):
    def run():
        values = digest(calls[0]())
        return values, timing.Replay(side, calls, case.waits).seconds_per_call()

    want, usual = run()
    print(f"{case} as shipped: {usual * 1e6:.1f} us", flush=True)
    for engine, name, value in chosen:
        label = f"tuning.{engine.__name__}.{name} {getattr(engine, name)} -> {value}"
        print(f"{case} {label}: ", end="", flush=True)  # so that a crash names its cause
        try:
            with tuned((engine, name, value)):
                got, seconds = run()
        except Exception as error:
            print(f"refused: {str(error).strip().splitlines()[:1]}", flush=True)
        else:
            is_right = np.allclose(got, want, rtol=0, atol=4e-3 * np.abs(want).max())
            print(f"{usual / seconds:.2f}x as fast" if is_right else "WRONG RESULT", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("row", choices=GPU_TARGETS)
    parser.add_argument("--compile", action="store_true", help="only fill CuPy's kernel cache")
    parser.add_argument("--rehearse", action="store_true", help="use the stubbed driver")
    parser.add_argument("--most", type=int, help="the most values to try in each case")
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    args = parser.parse_args()
    if args.rehearse:
        stub_driver.install()
    timing = import_module("tests.benchmarks.gpu_timing")  # it asks whether the stub is there
    side, kernels = timing.CupySide(), []
    for case in GPU_CASES:
        if case.name != args.row or "piled" in case.variant or args.only not in str(case):
            continue
        with side.active():
            count = 1 if args.compile else timing.set_count(case.least_bytes(), case.waits)
            sets = [timing.placed(side, case.data(args.rehearse)) for _ in range(count)]
            calls = [data.call(case.direction) for data in sets]
            found = trials(calls[0], settings() if args.most != 0 else ())
            (shipped, _), *others = found.items()
            if args.compile:
                for launch, _ in shipped:
                    load_function(launch.kernel)
                kernels += [launch.kernel for each, _ in others[: args.most] for launch, _ in each]
            else:
                time_case(timing, side, case, calls, [s for _, s in others[: args.most]])
    for kernel in dict.fromkeys(kernels):
        with suppress(side.cuda.compiler.CompileException):  # the timed run reports it
            load_function(kernel)


if __name__ == "__main__":
    main()
