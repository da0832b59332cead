"""A compiled call does, to the byte, what planning does, at sizes that it was not traced with."""

import gc
import warnings
import weakref
from unittest.mock import patch

import numpy as np
import pytest

import roikernels as rk
from roikernels._cuda.replay import forget_calls
from roikernels._cuda.replay.symbols import NotRecordable, Program, Stage, Symbol, mapped
from roikernels._cuda.replay.tracing import Trace
from roikernels._ops import replay
from roikernels._ops.call import Call
from tests.cuda.ledger import NAMES, Block, Ledger, Run
from tests.operators.examples import for_each


@pytest.fixture(autouse=True)
def _no_history():
    forget_calls()


def outcome(ledger, call, joined=()):
    """All that a call does, and whether it was planned."""
    ledger.start(joined)
    with (
        warnings.catch_warnings(record=True) as caught,
        patch.object(Call, "__init__", autospec=True, side_effect=Call.__init__) as planning,
    ):
        warnings.simplefilter("always")
        try:
            results = call()
        except (TypeError, ValueError) as error:
            results = repr(error)
    warned = [(str(warning.message), warning.filename) for warning in caught]
    return (results, type(results), warned, ledger.launches), planning.called


def blocks_in(value):
    if isinstance(value, list | tuple) and not isinstance(value, Block):
        return [block for item in value for block in blocks_in(item)]
    return [value] if isinstance(value, Block) else []


def is_replayed_as_planned(ledger, call):
    got, was_planned = outcome(ledger, call)
    workspace_bytes = ledger.workspace_bytes
    with patch.object(replay, "_split", return_value=False):
        want, _ = outcome(ledger, call)
        if ledger.launches and not was_planned:
            want, _ = outcome(ledger, call, scratch_of(ledger.blocks, blocks_in(want[0])))
            assert workspace_bytes == ledger.workspace_bytes
    assert got == want
    return bool(ledger.launches) and not was_planned


def scratch_of(blocks, results):
    """The numbers of the blocks that a caller neither gets nor reads a count from."""
    cut = [*{tuple(result)[:3] for result in results if len(result) > 3}]
    count = [((1,), np.int64, (8,))] * any(tuple(result)[3:] == (None, 1) for result in results)
    kept = {id(result) for result in results}
    for layout in cut + count:
        kept.add(id(next(block for block in blocks if block == layout and id(block) not in kept)))
    return {number for number, block in enumerate(blocks) if id(block) not in kept}


def check_hostile_runs(name, seeds):
    replays = 0
    for seed in seeds:
        run = Run(ledger := Ledger(), name, seed)
        replays += sum(is_replayed_as_planned(ledger, run.next()) for _ in range(40))
    assert replays > 2 * len(seeds)


@for_each(NAMES)
def test_any_sizes_strides_addresses_and_faults(name):
    check_hostile_runs(name, range(2))


@pytest.mark.slow
@for_each(NAMES)
def test_every_form_of_call(name):
    check_hostile_runs(name, range(2, 22))


@pytest.mark.slow
@for_each(NAMES)
def test_a_detectors_changing_sizes_are_soon_all_replayed(name):
    for seed in range(12):
        run = Run(ledger := Ledger(), name, seed, calm=True)
        planned = [outcome(ledger, run.next())[1] for _ in range(120)]
        assert sum(planned[60:]) <= 12, seed


def test_tracing_that_never_helps_becomes_rare():
    x = Run(Ledger(), "max_pool", 0, calm=True).array((0, 1, 8, 8))
    with patch.object(Trace, "compile", autospec=True, side_effect=Trace.compile) as tracing:
        for _ in range(2000):
            rk.max_pool(x, 2)
    assert 0 < tracing.call_count < 40


def test_a_compiled_call_keeps_no_array_of_the_callers():
    run, watched = Run(Ledger(), "roi_align", 0, calm=True), []
    gc.disable()
    try:
        for count in range(1, 6):
            x, boxes = run.array((1, 4, 9, 9)), np.tile([1.0, 1, 5, 5], (count, 1))
            x.owner = np.empty(1)
            watched += weakref.ref(x.owner), weakref.ref(boxes)
            rk.roi_align(x, boxes, 2)
        del x, boxes
        assert [reference() for reference in watched] == [None] * 10
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "escape", [hash, lambda n: n / 2, lambda n: n == 7.0, lambda n: n * np.int64(2), round]
)
def test_no_value_escapes_a_symbol_unnoticed(escape):
    with pytest.raises((TypeError, NotRecordable)):
        escape(Symbol(Program(), 7, [], Stage.GIVEN))


@pytest.mark.parametrize("use", [range, float, lambda n: "-" * n, lambda n: mapped(int, [n])])
def test_a_use_as_an_index_ties_the_program_to_that_value(use):
    symbol = Symbol(program := Program(), 7, [], Stage.GIVEN)
    assert use(symbol) == use(7)
    assert program.lines([]) == [f"if not {symbol.name} == 7: return None"]
