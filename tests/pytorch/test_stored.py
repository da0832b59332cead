"""What each release saved still loads, and gives what it gave. See store_release.py."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

import roikernels.torch as rkt
from roikernels.torch import vision
from tests.pytorch.store_release import MODELS, STORED, modules, pooled_by, trained

every_release = pytest.mark.parametrize("release", MODELS)


@cache
def expected(release):
    return torch.load(STORED / release / "expected.pt")


def program(release):
    return torch.export.load(STORED / release / "program.pt2").module()


@every_release
def test_an_exported_program_runs_and_trains(release):
    assert_close(trained(program(release)), expected(release)["program"])
    assert_close(trained(MODELS[release]()), expected(release)["program"])


@pytest.mark.slow
@every_release
def test_an_exported_program_compiles(release):
    compiled = torch.compile(program(release), fullgraph=True, backend="aot_eager")
    assert_close(trained(compiled), expected(release)["program"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("file", "key"), [("scripted.pt", "scripted"), ("traced.pt", "program")])
def test_torchscript_runs_and_trains(file, key):
    assert_close(trained(torch.jit.load(STORED / "0.2.0" / file)), expected("0.2.0")[key])


@pytest.mark.parametrize(("release", "count"), [("0.1.0", 30), ("0.2.0", 99)])
def test_every_op_has_its_schema(release, count):
    assert len(expected(release)["schemas"]) == count
    for schema in expected(release)["schemas"]:
        name, _, overload = schema.split("(")[0].removeprefix("roikernels::").partition(".")
        op = getattr(getattr(torch.ops.roikernels, name), overload or "default")
        assert str(op._schema) == schema


@pytest.mark.parametrize(("release", "count"), [("0.1.0", 30), ("0.2.0", 35)])
@torch.no_grad()
def test_every_op_of_every_direction_gives_its_results(release, count):
    assert len({name for name, _, _ in expected(release)["calls"]}) == count
    for name, arguments, results in expected(release)["calls"]:
        assert_close(getattr(torch.ops.roikernels, name).default(*arguments), results)


@every_release
def test_pickled_modules(release):
    loaded = torch.load(STORED / release / "modules.pt", weights_only=False)
    assert_close(pooled_by(loaded), expected(release)["modules"])
    assert repr(loaded) == repr(torch.nn.ModuleDict(modules()))
    paths = {type(module).__module__ for module in loaded.values()}
    assert paths == {rkt.__name__, vision.__name__}


def test_a_pickled_layer_stays_swapped():
    layer = torch.load(STORED / "0.2.0" / "swapped.pt", weights_only=False)
    assert_close(trained(layer), expected("0.2.0")["swapped"])


@every_release
def test_a_state_dict(release):
    fresh = torch.nn.ModuleDict(modules())
    fresh.load_state_dict(torch.load(STORED / release / "state.pt"))
    assert_close(pooled_by(fresh), expected(release)["modules"])
