"""The Numba back end survives forks, Ctrl-C and the interpreter's exit."""

import threading
import time

import pytest

from roikernels._numba import threads
from tests.operators.processes import run_python

pytest.importorskip("numba")

START = """
import atexit, os, signal, sys, threading, time
import numpy as np, roikernels as rk

rk.set_num_threads(2)
x = np.full((8, 64, 64, 64), 3, np.float32)

def pool():
    print(rk.adaptive_avg_pool(x, 1).mean(), flush=True)

def when_imported(name, action):
    def hook(event, arguments):
        if event == "exec" and getattr(arguments[0], "co_filename", "").endswith(name) and todo:
            todo.pop()()
    todo = [action]
    sys.addaudithook(hook)
"""


def run(script, **settings):
    settings |= {"ROIKERNELS_CPU_BACKEND": "numba", "OPENBLAS_NUM_THREADS": "1"}
    return run_python("-c", script, seconds=300, **settings).split()


FORK = """
busy = threading.Event()
def linger(*_):
    if not busy.is_set():
        busy.set()
        time.sleep(0.5)
{trap}
thread = threading.Thread(target=pool)
thread.start()
assert busy.wait(200)
if not os.fork():
    signal.alarm(100)
    pool()
    os._exit(0)
assert os.wait()[1] == 0
"""
WHILE_COMPILING = """
from numba.core import event
class Trap(event.Listener):
    on_start = on_end = linger
event.register("numba:compile", Trap())
"""
TRAPS = {
    "importing Numba": "when_imported('numba/core/types/scalars.py', linger)",
    "importing an engine": "when_imported('window/rows.py', linger)",
    "compiling": WHILE_COMPILING,
}


@pytest.mark.slow
@pytest.mark.parametrize("moment", TRAPS)
def test_a_fork_during_another_threads_first_call(moment, tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path)} if moment == "compiling" else {}
    assert "".join(run(START + FORK.format(trap=TRAPS[moment]), **settings)) == "3.0" * 2


INTERRUPT = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
when_imported({module!r}, lambda: signal.raise_signal(signal.SIGINT))
try:
    pool()
except KeyboardInterrupt:
    print("interrupted")
pool()
print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


@pytest.mark.slow
@pytest.mark.parametrize("module", ["numba/core/dispatcher.py", "numba/np/linalg.py", "halves.py"])
def test_ctrl_c_during_the_first_import(module):
    assert run(START + INTERRUPT.format(module=module)) == ["interrupted", "3.0", "True"]


LONG_CALL = """
signal.signal(signal.SIGINT, signal.default_int_handler)
rng = np.random.default_rng(0)
# These cross one another, but no two overlap enough to be dropped.
boxes = rng.uniform([0, 0, 900, 1, 0], [2, 2, 1000, 2, 3], (300_000, 5)).astype(np.float32)
call = lambda boxes: {call}
call(boxes[:20])
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
start = time.process_time()
try:
    call(boxes)
except KeyboardInterrupt:
    print(time.process_time() - start < 5)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "rk.nms_rotated(boxes, boxes[:, 0], 1, groups=boxes[:, 4] > 1.5)",
        "rk.roi_align_rotated(x[:1], boxes[:9000] / 30, 1, sampling_ratio=200)",
    ],
)
def test_ctrl_c_stops_a_long_call(call):
    assert run(START + LONG_CALL.format(call=call)) == ["True"]


@pytest.mark.slow
def test_numpy_stands_in_when_numba_may_not_compile():
    assert run(START + "pool()", NUMBA_DISABLE_JIT="1") == ["3.0"]


LATE = """
atexit.register(pool)
threading.Thread(target=lambda: (threading.main_thread().join(), pool())).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_large_calls_after_the_main_thread_has_ended(earlier_calls):
    assert run(START + "pool()\n" * earlier_calls + LATE) == ["3.0"] * (earlier_calls + 2)


@pytest.mark.slow
def test_importing_the_package_at_exit():
    assert run(f"import atexit, threading; atexit.register(exec, {START + 'pool()'!r}, {{}})") == [
        "3.0"
    ]


@pytest.mark.parametrize("count", [1, 3])
def test_an_interrupt_leaves_the_rest_of_a_long_call_undone(monkeypatch, count):
    def work(first, stop):
        done.append(stop - first)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.005)

    done = []
    monkeypatch.setattr(threads, "chosen", count)
    with pytest.raises(KeyboardInterrupt):
        threads.run_shared(work, 1000, 1e12)
    assert sum(done) < 500


def test_every_item_runs_once_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    threads._close_pool()
    monkeypatch.setattr(threads, "chosen", 4)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    threads.run_shared(lambda first, stop: done.extend(range(first, stop)), 100, 1e9)
    assert done == list(range(100))
