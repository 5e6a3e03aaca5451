"""`accumulate` and its CPU kernel, against each sample's gradient from autograd in float64."""

import random

import pytest
import torch
from torch.testing import assert_close

from lifelong_kernels import _C
from lifelong_kernels.importance.per_sample import factors
from lifelong_kernels.importance.per_sample.factors import Convolved, Dense, Outer, Rows, accumulate
from tests.support.global_state import instruction_set, thread_count

WEIGHT = 0.75
add_powers_ = torch.ops.lifelong_kernels.add_powers_


@pytest.fixture(params=[*_C.instruction_sets(), "torch"])
def route(request, monkeypatch):
    """Each build of the kernel, also for the shapes at which torch is faster, and then torch."""
    native = request.param != "torch"
    monkeypatch.setattr(factors, "_suits_kernel", lambda total, factor: native)
    with instruction_set(request.param if native else _C.instruction_set()):
        yield


def gradient(factor, n, shape):
    weight = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    match factor:
        case Outer(left, right):
            result, grad = right[n].double() @ weight.T, left[n]
        case Rows(indices, values):
            result, grad = weight[indices[n]], values[n]
        case Dense(values):
            result, grad = weight, values[n].view(shape)
        case Convolved():
            result = torch.convolution(factor.inputs[n].double(), weight, None, *factor[2:])
            grad = factor.grad[n]
    return torch.autograd.grad(result, weight, grad.double())[0]


def check(total, uses, power):
    expected = total.double()
    for n in range(len(uses[0][0])):
        expected += WEIGHT * sum(gradient(use, n, total.shape) for use in uses).abs() ** power
    accumulate(total, uses, power, WEIGHT)
    scale = float(expected.max()) if total.numel() else 0
    assert_close(total.double(), expected, rtol=1e-5, atol=2e-6 * scale)


def scattered(rng, *shape):
    """Random numbers, with the dimensions in any order in memory, and at times with gaps."""
    order = rng.sample(range(len(shape)), len(shape))
    if rng.random() < 0.5:
        order.sort()
    step = rng.choice([1, 1, 1, 2])
    whole = torch.randn(*(shape[d] for d in order), step)[..., 0]
    return whole.permute(*(order.index(d) for d in range(len(shape))))


def random_convolution(rng):
    dims, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 2, 3]), rng.random() < 0.3
    taps, stride, dilation = ([rng.randint(1, 3) for _ in range(dims)] for _ in range(3))
    padding = [rng.randint(0, 3) for _ in range(dims)]
    extra = [rng.randrange(s) if transposed else 0 for s in stride]
    reach = zip(taps, dilation, padding, strict=True)
    least = [2 * p + 1 if transposed else max((k - 1) * d + 1 - 2 * p, 1) for k, d, p in reach]
    sizes = [size + rng.randrange([80, 9, 3][dims - 1]) for size in least]
    a, b = (rng.choice([1, 2, 3, 7, 12, 16, 17, 35][: 10 - 2 * dims]) for _ in range(2))
    if rng.random() < 0.15:
        groups, a, b = a, 1, 1  # depthwise
    total = scattered(rng, groups * a, b, *taps).abs_()
    settings = stride, padding, dilation, transposed, extra, groups
    samples, rows = rng.randint(1, 4), rng.choice([1, 1, 2])
    inputs = scattered(rng, samples, rows, groups * (a if transposed else b), *sizes)
    result = torch.convolution(inputs[0].double(), total.double(), None, *settings)
    return total, Convolved(scattered(rng, samples, *result.shape), inputs, *settings)


def image_convolution(samples, outputs, inputs, size, groups=1):
    grad, images = (torch.randn(samples, 1, c, size, size) for c in (outputs, inputs))
    factor = Convolved(grad, images, [1, 1], [1, 1], [1, 1], False, [0, 0], groups)
    return torch.rand(outputs, inputs // groups, 3, 3), factor


def linear(samples, rows, outputs, inputs):
    factor = Outer(torch.randn(samples, rows, outputs), torch.randn(samples, rows, inputs))
    return torch.rand(outputs, inputs), factor


# Between them: shares of samples, several blocks of samples, cut rows, cut columns, and groups.
LARGE = {
    "first layer": lambda: image_convolution(37, 32, 3, 20),
    "small images": lambda: image_convolution(70, 130, 70, 3),
    "groups": lambda: image_convolution(9, 96, 120, 9, groups=3),
    "depthwise": lambda: image_convolution(3, 203, 203, 40, groups=203),
    "tall": lambda: linear(19, 33, 1001, 290),
    "wide": lambda: linear(3, 600, 8, 1100),
    "narrow": lambda: linear(5, 40, 1100, 8),
    "vectors": lambda: linear(70, 1, 250, 300),
}


@pytest.mark.parametrize("power", [1, 2])
def test_any_convolution(route, power):
    rng = random.Random(power)
    for _ in range(100):
        total, factor = random_convolution(rng)
        check(total, [factor], power)


@pytest.mark.parametrize("power", [1, 2])
def test_every_edge_of_a_tile(route, power):
    rng = random.Random(power)
    for outputs in range(1, 27):
        for inputs in (1, 4, 5, 8, 9, 16, 17, 32, 33, 64):
            rows = rng.choice([1, 2, 5, 21])
            outer = Outer(scattered(rng, 3, rows, outputs), scattered(rng, 3, rows, inputs))
            check(scattered(rng, outputs, inputs).abs_(), [outer], power)


@pytest.mark.parametrize("name", LARGE)
def test_weights_of_many_blocks(route, name):
    total, factor = LARGE[name]()
    check(total, [factor], 2)


@pytest.mark.parametrize("name", LARGE)
def test_the_kernel_does_not_depend_on_the_thread_count(name):
    start, factor = LARGE[name]()
    totals = []
    for threads in (1, 2, 3, 7):
        with thread_count(threads):
            totals.append(start.clone())
            factors._accumulate_in_kernel(totals[-1], factor, 2, WEIGHT)
    assert all(torch.equal(total, totals[0]) for total in totals[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(dtype, monkeypatch):
    monkeypatch.setitem(factors._TILE, "cpu", 700)
    for total, factor in (linear(5, 6, 20, 30), linear(5, 1, 9, 7), image_convolution(5, 6, 4, 5)):
        cast = type(factor)(factor[0].to(dtype), factor[1].to(dtype), *factor[2:])
        check(total.to(torch.promote_types(dtype, torch.float32)), [cast], 2)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("words", [10, 300])
@pytest.mark.parametrize("rows", [1, 6])
def test_uses_are_summed_before_the_power(route, power, words, rows):
    total, outer = linear(4, rows, words, 20)
    lookup = Rows(torch.randint(8, (4, 6)) * (words // 8), torch.randn(4, 6, 20))
    other, dense = linear(4, 3, words, 20)[1], Dense(torch.randn(4, words, 20))
    for uses in ([outer, lookup], [outer, other], [lookup, outer, dense], [lookup], [dense]):
        check(total.clone(), uses, power)


def test_a_convolution_used_twice(route):
    total, first = image_convolution(3, 5, 4, 6)
    check(total, [first, image_convolution(3, 5, 4, 2)[1]], 2)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)])
def test_empty_factors_add_nothing(route, shape):
    samples, rows, outputs, inputs = shape
    total, image = image_convolution(samples, outputs, inputs, 4)
    image = image._replace(grad=image.grad[:, :rows], inputs=image.inputs[:, :rows])
    for start, factor in (linear(*shape), (total, image)):
        accumulate(total := start.clone(), [factor], 2, WEIGHT)
        assert torch.equal(total, start)


def test_a_broadcast_gradient(route):
    total, outer = linear(3, 5, 13, 33)
    check(total, [outer._replace(left=torch.tensor(0.5).expand(3, 5, 13))], 1)


@pytest.mark.parametrize("power", [1, 2])
def test_a_nan_reaches_its_own_row_alone(route, power):
    total, outer = linear(3, 5, 13, 33)
    outer.left[1, 2, 7] = torch.nan
    accumulate(total, [outer], power, WEIGHT)
    assert torch.equal(total.isnan(), (torch.arange(13) == 7)[:, None].expand(13, 33))


@pytest.mark.skipif(_C.instruction_set() == "baseline", reason="torch serves this processor")
@pytest.mark.parametrize("name", LARGE)
def test_usual_layers_take_the_kernel(name):
    total, factor = LARGE[name]()
    with torch.autograd.profiler.profile() as profile:
        accumulate(total, [factor], 2, WEIGHT)
    assert "lifelong_kernels::add_powers_" in {event.name for event in profile.function_events}


class OnGpu(torch.Tensor):
    is_cuda, is_cpu = True, False


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_16_bit_products_on_each_gpu(dtype, capability, monkeypatch):
    able, mixed, real_bmm = dtype == torch.float16 or capability >= (8, 0), [], torch.bmm

    def bmm(a, b, out_dtype=None):
        if out_dtype and not able:
            raise RuntimeError("bfloat16 into float32 needs compute capability 8.0")
        mixed.append(bool(out_dtype))
        return real_bmm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype))

    monkeypatch.setattr(torch, "bmm", bmm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    total, outer = linear(3, 5, 6, 7)
    check(total.as_subclass(OnGpu), [Outer(*(t.to(dtype).as_subclass(OnGpu) for t in outer))], 2)
    assert mixed == [able]


def freed(*shape):
    tensor = torch.ones(shape)
    tensor.untyped_storage().resize_(4)
    return tensor


SHARED = torch.ones(4, 6, 5)
REFUSALS = [
    ("same number of dimensions", lambda: {"left": torch.ones(2, 4)}),
    ("3 samples", lambda: {"left": torch.ones(3, 4, 5)}),
    ("groups must divide", lambda: {"groups": 0}),
    ("groups must divide", lambda: {"groups": 4}),
    ("must begin with 4, 3", lambda: {"groups": 2}),
    ("power must be", lambda: {"power": 3}),
    ("stride needs", lambda: {"stride": [0]}),
    ("padding needs", lambda: {"padding": [2**62]}),
    ("dilation needs", lambda: {"dilation": [1, 1]}),
    ("right must be float32", lambda: {"right": torch.ones(2, 6, 5).double()}),
    ("left reaches beyond its storage", lambda: {"left": freed(2, 4, 5)}),
    ("elements of total", lambda: {"total": torch.zeros(6, 1).expand(4, 6, 1)}),
    ("share memory with", lambda: {"total": SHARED[:, :, :1], "right": SHARED[:2]}),
]


@pytest.mark.parametrize(("message", "change"), REFUSALS)
def test_the_op_refuses_before_it_writes(message, change):
    tensors = {"total": (4, 6, 1), "left": (2, 4, 5), "right": (2, 6, 5)}
    arguments = {name: torch.ones(shape) for name, shape in tensors.items()}
    arguments |= {"stride": [1], "padding": [0], "dilation": [1], "groups": 1, "power": 2}
    arguments |= change()
    before = arguments["total"].clone()
    with pytest.raises(RuntimeError, match=message):
        add_powers_(**arguments, weight=1.0)
    assert torch.equal(arguments["total"], before)
