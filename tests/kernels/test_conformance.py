"""Every back end, on every device, computes the documented formulas and gives the same bits."""

import numpy as np
import pytest
import torch

from lifelong_kernels import _C, ops
from tests.support import oracle
from tests.support.checkpoints import FIXTURES
from tests.support.global_state import instruction_set, thread_count
from tests.support.oracle import DTYPES, as_float64, assert_near, assert_same

F32, F64, BF16, F16 = DTYPES
NESTEROV = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "strength": 4.0}  # 3/8 of weights stiff
ADAMW = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1, "strength": 4.0}


def random_tensors(sizes, dtype, device, positive=False):
    return [(torch.rand if positive else torch.randn)(n).to(device, dtype) for n in sizes]


def random_streams(sizes, dtype, device, state=None):
    """Weights, gradients, momenta, importances and anchors."""
    state = state or torch.promote_types(dtype, F32)
    dtypes = (dtype, dtype, state, state, state)
    return [random_tensors(sizes, d, device, positive=i == 3) for i, d in enumerate(dtypes)]


def step_counts(params, start=0.0):
    return [torch.tensor(start, dtype=F64, device=p.device) for p in params]


def check_momentum(target, tensors, **settings):
    expected = [oracle.momentum(*entry, **settings) for entry in zip(*tensors, strict=True)]
    params, grads, accums, importances, anchors = tensors
    untouched = [[t.clone() for t in ts] for ts in (grads, importances, anchors)]
    penalty = {"importances": importances, "anchors": anchors}
    ops.apply_momentum_(params, grads, accums, **penalty, **settings, backend=target.backend)
    for param, accum, (theta, v) in zip(params, accums, expected, strict=True):
        assert_near(param, theta)
        assert_near(accum, v)
    assert_same([grads, importances, anchors], untouched)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("nesterov", [False, True])
def test_equals_tensorflow_bit_for_bit(target, dtype, nesterov):
    recorded = np.load(FIXTURES / "apply_momentum.npz")
    settings = {key: float(recorded[key]) for key in ("lr", "momentum")}
    start, grads, history = (
        torch.tensor(recorded[f"{dtype}_{key}"], device=target.device)
        for key in ("start", "grads", nesterov)
    )
    param, accum = start, torch.zeros_like(start)
    for grad, expected in zip(grads, history, strict=True):
        ops.apply_momentum_(
            param, grad, accum, **settings, nesterov=nesterov, backend=target.backend
        )
        assert_same(torch.stack([param, accum]), expected)


def test_stored_weights_are_nesterovs_look_ahead_point(target):
    lr, mu = 0.05, 0.9
    classic = torch.randn(20, dtype=F64, device=target.device)
    param, accum, velocity = classic.clone(), torch.zeros_like(classic), torch.zeros_like(classic)
    for _ in range(20):
        velocity = mu * velocity + (classic - lr * mu * velocity).sinh()
        classic = classic - lr * velocity
        ops.apply_momentum_(
            param, param.sinh(), accum, lr=lr, momentum=mu, nesterov=True, backend=target.backend
        )
        assert_near(param, classic - lr * mu * velocity)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_element_is_updated_once(target, dtype):
    small = range(1, 131, 43 if target.interpreted else 1)
    sizes = [1, 1, 0, 1, 0, (), *small, 4096, 4097, 0]
    check_momentum(target, random_streams(sizes, dtype, target.device), **NESTEROV)


def test_plain_momentum_with_weight_decay(target):
    settings = {**NESTEROV, "nesterov": False, "weight_decay": 0.1}
    check_momentum(target, random_streams([700], F32, target.device), **settings)


def test_thousands_of_tiny_tensors(target):
    sizes = [1 + i % 3 for i in range(30 if target.interpreted else 5000)]
    params, grads, accums, *_ = random_streams(sizes, F32, target.device)
    theta, g, v = map(torch.cat, (params, grads, accums))
    ops.apply_momentum_(params, grads, accums, lr=0.5, momentum=0.25, backend=target.backend)
    assert_same(torch.cat(params), theta - (v * 0.25 + g) * 0.5)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_views_at_odd_offsets_leave_their_neighbours_alone(target, dtype):
    buffers = random_streams([3000], dtype, target.device)
    before = buffers[0][0].clone()
    check_momentum(target, [[b[1:4], b[4:68], b[101:2900]] for (b,) in buffers], **NESTEROV)
    for gap in (slice(0, 1), slice(68, 101), slice(2900, None)):
        assert_same(buffers[0][0][gap], before[gap])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights_mapped_from_a_file_at_an_odd_byte(target, dtype):
    if target.device != "cpu":
        pytest.skip("only the CPU maps files")
    tensors = random_streams([101], dtype, "cpu")
    mapped = torch.frombuffer(bytearray(1 + 101 * dtype.itemsize), dtype=dtype, offset=1)
    tensors[0] = [mapped.copy_(tensors[0][0])]
    check_momentum(target, tensors, **NESTEROV)


LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_elements_pair_by_index(target, layout):
    tensors = random_streams([(2, 3, 2, 2)] * 5, F32, target.device)
    for stream in range(5):
        tensors[stream][stream] = LAYOUTS[layout](tensors[stream][stream])
    tensors[1][0] = torch.randn(3, 1, 1, device=target.device).expand(2, 3, 2, 2)
    check_momentum(target, tensors, **NESTEROV)


def test_dtypes_and_penalties_mix_in_one_call(target):
    parts = [random_streams([50], dtype, target.device) for dtype in DTYPES]
    params, grads, accums, importances, anchors = ([p[s][0] for p in parts] for s in range(5))
    importances[2].zero_(), grads[0].zero_()
    entries = zip(params, grads, accums, importances, anchors, strict=True)
    expected = [oracle.momentum(*entry, **NESTEROV)[0] for entry in entries]
    importances[2] = anchors[2] = grads[0] = None
    penalty = {"importances": importances, "anchors": anchors}
    ops.apply_momentum_(params, grads, accums, **penalty, **NESTEROV, backend=target.backend)
    for param, theta in zip(params, expected, strict=True):
        assert_near(param, theta)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_adamw(target, dtype):
    params, grads, m, importances, anchors = random_streams([3, 0, 1500], dtype, target.device)
    v, steps = [t.square() for t in m], step_counts(params, 4.0)
    entries = zip(params, grads, m, v, importances, anchors, strict=True)
    expected = [oracle.adamw(*entry, t=5, **ADAMW) for entry in entries]
    options = {"importances": importances, "anchors": anchors, "backend": target.backend}
    ops.apply_adam_(params, grads, m, v, steps, decoupled=True, **ADAMW, **options)
    for i, results in enumerate(expected):
        for actual, wanted in zip((params[i], m[i], v[i]), results, strict=True):
            assert_near(actual, wanted)
    assert [step.item() for step in steps] == [5, 5, 5]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_penalty_gradient_value_and_norm(target, dtype):
    params, grads, _, importances, anchors = random_streams([5, 0, 20_000], dtype, target.device)
    theta, g, b, anchor = (
        as_float64(torch.cat(ts)) for ts in (params, grads, importances, anchors)
    )
    options = {"strength": 3.0, "backend": target.backend}
    value = ops.penalty_value(params, importances, anchors, **options)
    assert value.shape == () and value.device == params[0].device
    tolerance = 1e-13 if dtype == F64 else 1e-7
    assert value.item() == pytest.approx(3 * (b * (theta - anchor) ** 2).sum().item(), tolerance)
    assert_same(ops.penalty_value(params, importances, anchors, **options), value)
    norm = ops.squared_norm(grads, backend=target.backend)
    assert norm.item() == pytest.approx(g.square().sum().item(), tolerance)
    ops.add_penalty_grad_(params, grads, importances, anchors, **options)
    assert_near(torch.cat(grads), g + 6 * b * (theta - anchor))


def test_fold_completes_the_square(target):
    (theta,), (x,), (added,), (b,), (anchor,) = random_streams([300], F64, target.device)
    added.abs_()[:20], b[10:30] = 0, 0
    expected = (0.5 * b * (x - anchor) ** 2 + added * (x - theta) ** 2).sum()
    constant = ops.fold_(theta, added, b, anchor, decay=0.5, backend=target.backend)
    assert_near((b * (x - anchor) ** 2).sum() + constant, expected)
    assert ops.fold_(x, None, b, anchor, online=True, backend=target.backend) == 0
    assert_same(anchor, x)


@pytest.mark.parametrize("nesterov", [False, True])
def test_any_strength_converges_to_the_penalised_optimum(target, nesterov):
    strengths = torch.logspace(-3, 12, 301, device=target.device)
    goal, anchor, param = random_tensors([301] * 3, F32, target.device)
    accum = torch.zeros_like(param)
    settings = {"lr": 0.3, "momentum": 0.5, "nesterov": nesterov, "backend": target.backend}
    penalty = {"importances": strengths / 1e12, "anchors": anchor, "strength": 1e12}
    for _ in range(50):
        ops.apply_momentum_(param, param - goal, accum, **settings, **penalty)
    torch.testing.assert_close(param, (goal + 2 * strengths * anchor) / (1 + 2 * strengths))


def run_all_rules(backend, device, dtype, state, rounding):
    """Every element-wise rule, from subnormal to overflowing inputs."""
    torch.manual_seed(1)
    tensors = random_streams([2500, 7], dtype, "cpu", state)
    for stream in tensors:
        stream[0][:1000] *= 10 ** (torch.rand(1000) * 50 - 45)
    tensors[1][0][:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    params, grads, m, importances, anchors = ([t.to(device) for t in ts] for ts in tensors)
    v, steps = [t.abs() for t in m], step_counts(params, 1000.0)
    corrections = [torch.zeros_like(p, dtype=torch.int16) for p in params]
    options = {
        "importances": importances,
        "anchors": anchors,
        "corrections": corrections if rounding == "corrected" else None,
        "stochastic": rounding == "stochastic",
        "grad_scale": torch.tensor(3.0, device=device),
        "backend": backend,
    }
    ops.apply_momentum_(params, grads, m, steps=steps, dampening=0.1, **NESTEROV, **options)
    ops.apply_adam_(params, grads, m, v, steps, **ADAMW, **options)
    ops.add_penalty_grad_(params, grads, importances, anchors, strength=0.7, backend=backend)
    counts = steps if options["stochastic"] else None
    ops.fold_(params, v, importances, anchors, decay=0.9, steps=counts, backend=backend)
    return params, grads, m, v, importances, anchors, corrections


@pytest.mark.parametrize(
    ("dtype", "state", "rounding"),
    [
        *((dtype, None, "nearest") for dtype in DTYPES),
        *((dtype, None, "corrected") for dtype in (BF16, F16)),
        *((dtype, BF16, "stochastic") for dtype in (F32, BF16, F16)),
    ],
    ids=str,
)
def test_all_back_ends_give_the_same_bits(target, dtype, state, rounding):
    actual = run_all_rules(target.backend, target.device, dtype, state, rounding)
    with instruction_set("baseline"):
        assert_same(actual, run_all_rules("native", "cpu", dtype, state, rounding))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_every_16_bit_number_loads_and_rounds_as_in_torch(target, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    every = every[:: 17 if target.interpreted else 1].to(target.device, copy=True)
    options = {"lr": 1.0, "momentum": 0.0, "backend": target.backend}
    loaded = torch.zeros_like(every, dtype=F32)
    ops.apply_momentum_(loaded, every, None, **options)
    normal = every.float().abs() >= torch.finfo(F32).tiny
    assert_same(loaded[normal], -every.float()[normal])
    update = every.float() * torch.randint_like(loaded, -8, 9) * torch.finfo(dtype).eps / 8
    update[update.abs() < torch.finfo(F32).tiny] = 0
    expected = (every.float() - update).to(dtype)
    ops.apply_momentum_(every, update, None, **options)
    assert_same(every, expected)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("stochastic", [False, True])
def test_rounding_keeps_a_nan_whose_mantissa_is_full(target, dtype, stochastic):
    bits = torch.tensor([2**31 - 1, 0, 0, -1, 0] * 120, dtype=torch.int32, device=target.device)
    grad = bits.view(F32)
    param, m, v = (torch.ones_like(grad, dtype=dtype) for _ in range(3))
    options = {"lr": 0.1, "stochastic": stochastic, "backend": target.backend}
    ops.apply_adam_(param, grad, m, v, step_counts([param]), **options)
    for result in (param, m, v):
        assert_same(result.isnan(), grad.isnan())


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("rule", ["nesterov", "momentum", "adamw"])
def test_a_compact_step_follows_the_formula_with_no_bias(target, dtype, rule):
    n = 3001 if target.interpreted else 30_001
    (param,), (grad,), (m,), (b,), _ = random_streams([n], dtype, target.device, BF16)
    anchor, v = torch.randn_like(param), m.square()
    options = {"importances": b, "anchors": anchor, "stochastic": True, "backend": target.backend}
    if rule == "adamw":
        expected = oracle.adamw(param, grad, m, v, b, anchor, t=5, **ADAMW)
        steps = step_counts([param], 4.0)
        ops.apply_adam_(param, grad, m, v, steps, decoupled=True, **ADAMW, **options)
    else:
        settings = {**NESTEROV, "nesterov": rule == "nesterov", "weight_decay": 0.1}
        expected = oracle.momentum(param, grad, m, b, anchor, **settings)
        ops.apply_momentum_(param, grad, m, steps=step_counts([param]), **settings, **options)
    for actual, exact in zip((param, m, v), expected, strict=False):
        unit = exact.abs() * torch.finfo(actual.dtype).eps + 1e-5
        error = (as_float64(actual) - exact) * exact.sign() / unit
        assert error.abs().max() < 1 and error.mean().abs() < 1.5 / n**0.5


def test_compact_moments_do_not_stay_subnormal(target):
    param, grad = torch.ones(2, 300, device=target.device).bfloat16().unbind()
    m, v = torch.full((2, 300), 2e-38, dtype=BF16, device=target.device).unbind()
    steps, options = step_counts([param]), {"stochastic": True, "backend": target.backend}
    for _ in range(25):
        ops.apply_adam_(param, 0 * grad, m, v, steps, lr=0.1, betas=(0.5, 0.5), **options)
    assert not m.any() and (v >= torch.finfo(BF16).tiny).all() and (v < 3e-38).all()


def test_bfloat16_with_its_correction_is_float32(target):
    (param,), (grad,), (accum,), *_ = random_streams([1000], BF16, target.device)
    master, master_accum = param.float(), accum.clone()
    correction = torch.zeros_like(param, dtype=torch.int16)
    settings = {"lr": 1e-4, "momentum": 0.9, "backend": target.backend}
    for _ in range(5):
        ops.apply_momentum_(param, grad, accum, corrections=correction, **settings)
        ops.apply_momentum_(master, grad.float(), master_accum, **settings)
    assert_same((param.float().view(torch.int32) + correction).view(F32), master)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_stale_corrections_do_not_hurt_new_weights(target, dtype):
    param = torch.tensor([0.0, -0.0, 1.0, -2.0] * 10, dtype=dtype, device=target.device)
    correction = torch.randint_like(param, -(2**15), 2**15, dtype=torch.int16)
    before = param.clone()
    options = {"lr": 1.0, "momentum": 0.0, "corrections": correction, "backend": target.backend}
    ops.apply_momentum_(param, torch.zeros_like(param), None, **options)
    assert_same(param, before)


@pytest.mark.parametrize(("dtype", "start"), [(BF16, 1.0), (F16, 1.0), (F16, 2.0**-20)], ids=str)
def test_stochastic_rounding_is_unbiased_and_its_errors_cancel(target, dtype, start):
    n, info = 20_000, torch.finfo(dtype)
    spacing = max(start, info.tiny) * info.eps
    param = torch.full((n,), start, dtype=dtype, device=target.device)
    grad = torch.full_like(param, -0.25 * spacing, dtype=F32)
    options = {"steps": step_counts([param]), "stochastic": True, "backend": target.backend}
    for step in range(1, 9):
        ops.apply_momentum_(param, grad, None, lr=1.0, momentum=0.0, **options)
        ulps_moved = (as_float64(param) - start) / spacing
        assert ulps_moved.mean().item() == pytest.approx(step / 4, abs=0.015)
    assert ulps_moved.var() < 0.4  # independent draws would give 1.5


def test_a_skipped_step_changes_nothing(target):
    params, grads, m, v, _ = random_streams([10, 5000], F32, target.device)
    state = [params, m, v, step_counts(params)]
    before = [[t.clone() for t in ts] for ts in state]
    found_inf = torch.tensor([2.0], device=target.device)
    ops.apply_adam_(params, grads, *state[1:], lr=0.1, found_inf=found_inf, backend=target.backend)
    assert_same(state, before)


def test_a_tensor_lr_equals_a_float(target):
    (param,), (grad,), *_ = random_streams([40], F32, target.device)
    expected = param - grad * 0.25 - grad * 0.5 - grad * 0.125
    places = [(0.25, F32, target.device), (0.5, F64, target.device), (0.125, F32, "cpu")]
    for lr, dtype, device in places:
        rate = torch.tensor(lr, dtype=dtype, device=device)
        ops.apply_momentum_(param, grad, None, lr=rate, momentum=0.0, backend=target.backend)
    assert_same(param, expected)


def test_decaying_momentum_is_flushed_to_zero(target):
    param, accum = torch.ones(40, device=target.device), torch.full((40,), 1.2e-38)
    accum = accum.to(target.device)
    ops.apply_momentum_(param, [None], accum, lr=0.1, momentum=0.9, backend=target.backend)
    assert not accum.any()


def test_cpu_results_depend_on_neither_threads_nor_instruction_set():
    results = []
    for count, isa in zip((5, 2, 1), _C.instruction_sets() * 3, strict=False):
        torch.manual_seed(0)
        params, grads, accums, b, anchors = random_streams([100_001, 33, 70_000], BF16, "cpu", BF16)
        options = {"steps": step_counts(params), "stochastic": True, **NESTEROV}
        with thread_count(count), instruction_set(isa):
            ops.apply_momentum_(params, grads, accums, importances=b, anchors=anchors, **options)
            results.append([params, accums, ops.penalty_value(params, b, anchors, strength=0.3)])
    assert_same(results[1:], results[:-1])


@pytest.mark.huge
def test_more_than_two_to_the_31_elements(target):
    if target.interpreted:
        pytest.skip("it would take the interpreter days")
    n = 2**31 + 4099
    param, grad, b = (torch.ones(n, dtype=BF16, device=target.device) for _ in range(3))
    grad[-1] = 3
    ops.apply_momentum_(param, grad, None, lr=0.5, momentum=0.0, backend=target.backend)
    assert param[-1] == -0.5 and param[:-1].min() == param[:-1].max() == 0.5
    value = ops.penalty_value(param, b, grad, strength=0.1, backend=target.backend)
    assert value.item() == pytest.approx(0.1 * (0.25 * (n - 1) + 3.5**2), rel=1e-7)
