"""`swap_attention` on real `transformers` models."""

import copy
import functools
import pickle
from unittest.mock import patch

import pytest

import roikernels

torch = pytest.importorskip("torch")
swap_attention = pytest.importorskip("roikernels.torch.transformers").swap_attention
pytestmark = pytest.mark.slow
# A submodule, a function on the layer, and either function of the layer's module.
LAYERS = {"deformable_detr": 3, "d_fine": 2, "rt_detr_v2": 2, "mask2former": 2}
every_model = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(autouse=True)
def _on_numpy():
    """PyTorch's threads would spin between these tiny operations."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with roikernels.cpu_backend("numpy"):
        yield
    torch.set_num_threads(threads)


def build(name, **options):
    pytest.importorskip("transformers")
    from tests.attention import models

    return models.built(getattr(models, name), **options)


def run(model):
    """Its output, the gradients of its parameters, and how often it called `grid_sample`."""
    pictures = torch.rand(2, 3, 64, 96, dtype=torch.float64, generator=torch.manual_seed(1))
    functional = torch.nn.functional
    with patch.object(functional, "grid_sample", wraps=functional.grid_sample) as sampler:
        outputs = model(pixel_values=pictures)
    out = outputs.get("last_hidden_state", outputs.get("pixel_decoder_last_hidden_state"))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(
        (out * torch.rand_like(out)).sum(), parameters, allow_unused=True
    )
    return [out, *[g for g in gradients if g is not None]], sampler.call_count


@every_model
def test_outputs_and_gradients_stay_and_nothing_else_changes(name):
    model, other = build(name), build(name)
    want, calls = run(model)
    state = copy.deepcopy(model.state_dict())
    assert calls
    assert swap_attention(model) == swap_attention(model) == LAYERS[name]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for swapped in model, copy.deepcopy(model):
        got, calls = run(swapped)
        torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-8)
        assert not calls
    assert run(other)[1]


@pytest.mark.parametrize("name", ["deformable_detr", "d_fine", "mask2former"])
def test_a_pickled_model_stays_swapped(name):
    model = build(name)
    swap_attention(model)
    got, calls = run(pickle.loads(pickle.dumps(model)))
    torch.testing.assert_close(got, run(model)[0], rtol=0, atol=0)
    assert not calls


@pytest.mark.parametrize("name", ["d_fine", "rt_detr_v2"])
def test_discrete_sampling_is_left_alone(name):
    model = build(name, decoder_method="discrete")
    want, _ = run(model)
    with pytest.raises(ValueError, match="sample discretely"):
        swap_attention(model)
    torch.testing.assert_close(run(model)[0], want, rtol=0, atol=0)


def test_a_model_without_the_attention_is_refused():
    with pytest.raises(ValueError, match="Linear has no deformable attention"):
        swap_attention(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="model must be"):
        swap_attention("PekingU/rtdetr_r18vd")


def multi_scale_deformable_attention(
    value, value_spatial_shapes, sampling_locations, attention_weights
):
    raise AssertionError("the layer was not swapped")


def doubled(function):
    @functools.wraps(function)
    def call(*arguments):
        return 2 * function(*arguments)

    return call


class Unheard(torch.nn.Module):
    @doubled
    def forward(self, value, locations, weights):
        return multi_scale_deformable_attention(value, [(3, 4)], locations, weights)


def test_scripted_neighbours_and_wrapped_layers():
    model = torch.nn.Sequential(Unheard(), torch.jit.script(torch.nn.ReLU()), Unheard())
    bound = model[2].forward
    model[2].forward = torch.autocast("cpu")(bound)
    with pytest.raises(ValueError, match="forward wrapped"):
        swap_attention(model)
    assert type(model[0]) is Unheard
    model[2].forward = bound
    assert swap_attention(model) == swap_attention(model) == 2
    given = torch.rand(1, 12, 2, 4), torch.rand(1, 5, 2, 1, 3, 2), torch.rand(1, 5, 2, 1, 3)
    assert torch.equal(model[2](*given), model[0](*given))


def test_an_unknown_decorated_layer_is_found_and_compiles():
    layer = Unheard()
    given = torch.rand(1, 12, 2, 4), torch.rand(1, 5, 2, 1, 3, 2), torch.rand(1, 5, 2, 1, 3)
    want = 2 * roikernels.torch.deformable_attention(given[0], [(3, 4)], *given[1:])
    assert swap_attention(layer) == 1
    assert torch.equal(layer(*given), want)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*given), want)
    with pytest.raises(AssertionError, match="not swapped"):
        Unheard()(*given)
