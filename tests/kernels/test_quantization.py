"""8-bit state: its precision on every back end, its effect on training, and its checkpoints."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import lifelong_kernels as lk
from lifelong_kernels._native import extension, quantization
from tests.support import oracle
from tests.support.checkpoints import FIXTURES, saved_and_loaded
from tests.support.global_state import instruction_set, thread_count
from tests.support.oracle import as_float64, assert_same

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
OPTIMIZERS = {
    "SGD": (lk.SGD, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    "AdamW": (lk.AdamW, {"lr": 0.01}),
}
FIXTURE = FIXTURES / "format_2_8bit.pt"


def random_params(*shapes, dtype=F32, device="cpu"):
    return nn.ParameterList(torch.randn(shape).to(device, dtype) for shape in shapes)


def make_optimizer(model, kind="AdamW", compact="8bit", terms=None, strength=1.0, **options):
    backend = options.get("backend", "auto")
    penalty = lk.Penalty(
        model, strength, compact=compact if terms is None else terms, backend=backend
    )
    make, settings = OPTIMIZERS[kind]
    return make(model.parameters(), **settings | options, penalty=penalty, compact=compact)


def random_importance(model, draw=torch.rand):
    return {name: draw(p.shape).to(p.device) for name, p in model.named_parameters()}


def train(optimizer, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def snapshot(optimizer):
    return copy.deepcopy([[*optimizer.penalty.model], optimizer.state_dict()["state"]])


def quantize_and_dequantize(values, stream, target):
    values, result = values.to(target.device), torch.empty_like(values, device=target.device)
    parts = [torch.empty_like(values, dtype=torch.uint8)], [quantization.scales_like(values)]
    extension.encode_([values], *parts, stream, target.backend)
    extension.decode_([result], *parts, stream, target.backend)
    return result.cpu()


@pytest.mark.parametrize(
    ("stream", "decades", "error"),
    [("momentum", 3, 0.07), ("variance", 9, 1 / 16), ("importance", 10, 0.072)],
)
def test_codes_keep_their_precision_over_their_range_in_any_group(target, stream, decades, error):
    values = 10 ** (torch.rand(40, 45) * decades + torch.linspace(-30, 25, 40)[:, None])
    if stream == "momentum":
        values *= torch.randn(40, 45).sign()
    result = quantize_and_dequantize(values, stream, target)
    assert (result / values - 1).abs().max() < error
    if stream != "momentum":  # whose levels shift a little with the scale
        torch.testing.assert_close(
            quantize_and_dequantize(result, stream, target), result, rtol=1e-6, atol=0
        )


@pytest.mark.parametrize("stream", ["momentum", "variance", "importance"])
def test_every_code_means_what_saved_state_expects(target, stream):
    codes = torch.arange(256).repeat(3, 1)
    exponents = torch.tensor([4, 100, 200])[:, None] + torch.arange(16)
    scale = exponents.repeat_interleave(16, 1) << 23

    def as_float(bits):
        return bits.int().view(F32)

    expected = {
        "momentum": (as_float(scale + codes % 128 * 2**20) - as_float(scale))
        * (1 - codes // 128 * 2),
        "variance": as_float(scale + codes * 2**20),
        "importance": as_float(scale + codes * (2**23 // 7 + 1)) * (codes > 0),
    }
    result = torch.empty(3, 256, device=target.device)
    parts = ([part.to(target.device, torch.uint8)] for part in (codes, exponents))
    extension.decode_([result], *parts, stream, target.backend)
    assert_same(result, expected[stream])


@pytest.mark.parametrize("length", [17, 127, 257, 1000])
def test_a_row_that_ends_inside_a_group_steps_like_one_padded_with_zeros(target, length):
    padded_length = -(-length // 16) * 16
    weights, grad, importance = torch.randn(3, 19, padded_length).bfloat16().to(target.device)
    weights[:, length:] = grad[:, length:] = importance[:, length:] = 0
    results = []
    for columns in (length, padded_length):
        (param,) = model = nn.ParameterList([weights[:, :columns].clone()])
        optimizer = make_optimizer(model, backend=target.backend)
        optimizer.penalty.consolidate({"0": importance[:, :columns].abs()})
        param.grad = grad[:, :columns].clone()
        optimizer.step(), optimizer.step()
        moments = [optimizer.state[param][key] for key in ("exp_avg", "exp_avg_sq")]
        codes = [moment["codes"][:, :length] for moment in moments]
        results.append([param[:, :length], codes, [moment["scales"] for moment in moments]])
    assert_same(*results)


def test_an_importance_is_zero_only_if_it_was(target):
    values = torch.tensor([[0.0, -0.0, 1e-45, 1e-30, 1.0, 1e37] * 3, [1e-45, 0.0] * 9])
    result = quantize_and_dequantize(values, "importance", target)
    assert torch.equal(result > 0, values > 0) and result.isfinite().all()


def run_two_tasks(backend, device, dtype, kind, compact, terms):
    """Whole, padded and misaligned groups, from subnormal to overflowing gradients."""
    torch.manual_seed(1)
    model = random_params((70, 32), (9, 83), (2, 3, 16), (5,), dtype=dtype, device=device)
    optimizer = make_optimizer(model, kind, compact, terms, backend=backend, max_grad_norm=None)
    penalty, sums = optimizer.penalty, []
    for task in range(2):
        penalty.consolidate(
            random_importance(
                model, lambda s: 10 ** (torch.rand(s) * 20 - 16) * (torch.rand(s) > 0.1)
            )
        )
        for index, param in enumerate(model):
            grad = torch.randn(param.numel() + 1)
            grad[:200] *= 10 ** (torch.rand(len(grad[:200])) * 48 - 45)
            param.grad = grad.to(param)[index // 2 :][: param.numel()].view_as(param)
        if task:
            sums.append(penalty.value().cpu())
            model[0].grad[50, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
        optimizer.step()
    return snapshot(optimizer), sums


@pytest.mark.parametrize(
    "case",
    [
        (BF16, "AdamW", "8bit", "8bit"),
        (BF16, "SGD", "8bit", "8bit"),
        (F16, "AdamW", "8bit", "8bit"),
        (F32, "SGD", "8bit", "8bit"),
        (F32, "AdamW", "8bit", False),
        (F16, "SGD", False, "8bit"),
    ],
    ids=str,
)
def test_all_back_ends_give_the_same_bits(target, case):
    actual, sums = run_two_tasks(target.backend, target.device, *case)
    with instruction_set("baseline"):
        expected, expected_sums = run_two_tasks("native", "cpu", *case)
    assert_same(actual, expected)
    torch.testing.assert_close(sums, expected_sums, rtol=1e-12, atol=0)


def test_threads_do_not_change_the_bits():
    results = []
    for count in (1, 3):
        torch.manual_seed(0)
        with thread_count(count):
            optimizer = make_optimizer(
                random_params((301, 250), (300_001,), dtype=BF16), max_grad_norm=1.0
            )
            optimizer.penalty.consolidate(0.5), train(optimizer, range(2))
        results.append(snapshot(optimizer))
    assert_same(*results)
    assert all(quantization.is_quantized(entry["exp_avg"]) for entry in results[0][1].values())


def test_a_step_follows_the_formula_from_the_decoded_state(device):
    model = random_params((300, 250), device=device)
    optimizer = make_optimizer(model, max_grad_norm=1e9)
    optimizer.penalty.consolidate(random_importance(model)), train(optimizer, range(3))
    (param,), (term,) = model, optimizer.penalty.terms.values()

    def moments():
        entry = optimizer.state[param]
        return quantization.dequantize(entry["exp_avg"], "momentum"), quantization.dequantize(
            entry["exp_avg_sq"], "variance"
        )

    settings = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    theta, *expected = oracle.adamw(
        param, param.grad, *moments(), term.importance, term.anchor, t=4, strength=1.0, **settings
    )
    value = (as_float64(term.importance) * (as_float64(param) - as_float64(term.anchor)) ** 2).sum()
    assert optimizer.penalty.value().item() == pytest.approx(value.item(), rel=1e-6)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(
        as_float64(param.grad).norm().item(), rel=1e-6
    )
    oracle.assert_near(param, theta)
    for actual, exact in zip(moments(), expected, strict=True):
        error = (as_float64(actual) - exact) / (exact.abs() + 1e-3 * exact.abs().max())
        assert error.abs().max() < 1 / 8 and (error * exact.sign()).mean().abs() < 5e-4


def test_a_skipped_step_changes_no_code(target):
    optimizer = make_optimizer(random_params((3, 40), device=target.device), backend=target.backend)
    train(optimizer, [0])
    before = snapshot(optimizer)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 1.0], device=target.device)
    train(optimizer, [1])
    assert_same(snapshot(optimizer), before)


def test_nine_bytes_a_weight():
    (param,) = model = random_params((64, 256), dtype=BF16)
    optimizer = make_optimizer(model)
    optimizer.penalty.consolidate(1.0), train(optimizer, [0])
    (entry,) = optimizer.state_dict()["state"].values()
    tensors = [
        param,
        param.grad,
        *(t for value in entry.values() for t in quantization.tensors_of(value)),
    ]
    assert sum(t.untyped_storage().nbytes() for t in tensors) == 9.1875 * param.numel() + 8


def displacements(grad_at, importance, kind="AdamW", steps=200):
    """How far a matrix of weights moves, with float32 state and with 8-bit state."""
    found = []
    for compact in (False, "8bit"):
        torch.manual_seed(0)
        (param,) = model = random_params((64, 32))
        optimizer, start = (
            make_optimizer(model, kind, compact, weight_decay=0.0),
            param.detach().clone(),
        )
        optimizer.penalty.consolidate({"0": importance})
        for step in range(steps):
            param.grad = grad_at(step)
            optimizer.step()
        found.append(param.detach() - start)
    return found


def test_sparse_embedding_gradients_do_not_disturb_their_neighbours():
    def grad_at(step):
        grad = torch.randn(64, 32) * torch.logspace(-4, 0, 32)[torch.arange(32) * 7 % 32]
        return (grad * (torch.rand(64, 1) < 0.05) * (torch.arange(32) > 0)).to_sparse()

    exact, quantized = displacements(grad_at, torch.zeros(64, 32))
    assert (quantized - exact).norm() < 0.1 * exact.norm() and not quantized[:, 0].any()
    assert (quantized - exact).abs().max() < 0.3 * exact.abs().max()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("stiffness", [1e4, 1e8, 1e30])
def test_one_stiff_weight_does_not_disturb_its_neighbours(kind, stiffness):
    importance = torch.zeros(64, 32)
    importance[:, ::16] = stiffness
    moves = displacements(lambda _: torch.randn(64, 32) + 0.2, importance, kind)
    exact, quantized = (move[importance == 0] for move in moves)
    assert moves[1][:, ::16].abs().max() < 0.02
    assert quantized.abs().max() < 1.2 * exact.abs().max()
    if kind == "SGD" or stiffness < 1e6:  # beyond the codes' range, Adam's neighbours slow down
        assert (quantized - exact).norm() < 0.1 * exact.norm()


def test_the_second_moment_decays_and_momentum_reaches_zero():
    (param,) = model = random_params((64, 64))
    optimizer = make_optimizer(model)
    train(optimizer, [0])
    start = quantization.dequantize(optimizer.state[param]["exp_avg_sq"], "variance")
    param.grad.zero_()
    for _ in range(2000):
        optimizer.step()
    ratios = quantization.dequantize(optimizer.state[param]["exp_avg_sq"], "variance") / start
    assert ratios.mean().item() == pytest.approx(0.999**2000, rel=0.05)
    assert not quantization.dequantize(optimizer.state[param]["exp_avg"], "momentum").any()


def test_a_hundred_small_tasks_count_beside_a_large_one():
    (param,) = model = random_params((64, 64), dtype=BF16)
    penalty, start = lk.Penalty(model, 1.0, compact="8bit"), param.detach().clone()
    penalty.consolidate(1.0)
    assert torch.equal(penalty.terms["0"].anchor, param)
    param.data += 1
    for _ in range(100):
        penalty.consolidate(0.002)
    term = penalty.terms["0"]
    assert term.importance.mean().item() == pytest.approx(1.2, abs=0.01)
    assert (term.anchor - start).float().mean().item() == pytest.approx(0.2 / 1.2, abs=0.015)


def test_consolidate_holds_no_reference_to_the_importance():
    model = nn.Linear(32, 4).bfloat16()
    penalty = lk.Penalty(model, 1.0, compact="8bit")
    importance = lk.ewc(model, [(torch.randn(8, 32).bfloat16(), torch.randint(4, (8,)))])
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in importance.values()]
    gc.disable()
    try:
        penalty.consolidate(importance)
        del importance
        assert not any(storage() for storage in storages)
    finally:
        gc.enable()


def trained_optimizer(kind="AdamW", compact="8bit", dtype=BF16):
    torch.manual_seed(0)
    model = random_params((5, 40), (4, 2, 16), (3,), (2, 16), dtype=dtype)
    optimizer = make_optimizer(model, kind, compact)
    optimizer.penalty.consolidate(random_importance(model))
    model[3].requires_grad_(False)
    train(optimizer, range(3))
    return optimizer


def reloaded(optimizer, kind="AdamW", compact="8bit", saved=None):
    torch.save(optimizer.state_dict() if saved is None else saved, file := io.BytesIO())
    other = make_optimizer(copy.deepcopy(optimizer.penalty.model), kind, compact, strength=0.0)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_training_resumes_bit_for_bit(kind):
    optimizer = trained_optimizer(kind)
    others = reloaded(optimizer, kind), copy.deepcopy(optimizer)
    for current in (optimizer, *others):
        train(current, range(3, 6)), current.penalty.consolidate(0.1)
    for other in others:
        assert_same(
            [snapshot(other), other.penalty.value()],
            [snapshot(optimizer), optimizer.penalty.value()],
        )


@pytest.mark.parametrize("compact", [False, True])
def test_checkpoints_load_into_the_other_storages_and_back(compact):
    optimizer = trained_optimizer()
    other = reloaded(optimizer, compact=compact)
    for current in (other, reloaded(other)):
        for (_, saved_entry), (_, loaded_entry) in zip(
            optimizer.state.items(), current.state.items(), strict=False
        ):
            for key, stream in ("exp_avg", "momentum"), ("exp_avg_sq", "variance"):
                pair = (
                    quantization.dequantize(entry[key], stream).float()
                    for entry in (saved_entry, loaded_entry)
                )
                torch.testing.assert_close(*pair, rtol=0.004, atol=1e-5)
        torch.testing.assert_close(
            current.penalty.value(), optimizer.penalty.value(), rtol=0.004, atol=0
        )
        train(current, [3])


def test_loading_the_current_state_reuses_its_tensors():
    optimizer = trained_optimizer()
    entry = optimizer.state[optimizer.penalty.model[0]]["exp_avg"]
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[optimizer.penalty.model[0]]["exp_avg"]["codes"] is entry["codes"]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("compact", [False, True, "8bit"])
def test_loading_keeps_the_saved_tensors_only_if_asked(compact, assign):
    optimizer = trained_optimizer(compact=compact)
    saved = saved_and_loaded(optimizer.state_dict())
    before = copy.deepcopy(saved["state"][0])
    other = make_optimizer(copy.deepcopy(optimizer.penalty.model), compact=compact, strength=0.0)
    other.load_state_dict(saved, assign=assign)
    for key, value in other.state_dict()["state"][0].items():
        pairs = zip(*map(quantization.tensors_of, (value, saved["state"][0][key])), strict=True)
        assert all((a.data_ptr() == b.data_ptr()) == assign for a, b in pairs), key
    for current in (optimizer, other):
        train(current, range(3, 6)), current.penalty.consolidate(0.1)
    assert_same(snapshot(other), snapshot(optimizer))
    if not assign:
        assert_same(saved["state"][0], before)


def test_the_saved_format_still_opens():
    saved = torch.load(FIXTURE, weights_only=True)
    optimizer = reloaded(trained_optimizer(), compact=False, saved=saved["optimizer"])
    assert_same(optimizer.state_dict()["state"], saved["as float32"])
    assert_same(
        reloaded(trained_optimizer(), saved=saved["optimizer"]).state_dict()["state"],
        saved["optimizer"]["state"],
    )


@pytest.mark.parametrize(
    ("compact", "damage", "message"),
    [
        (
            False,
            lambda entry: entry["importance"].fill_(torch.nan),
            "importance of '0' contains NaN",
        ),
        (False, lambda entry: entry["importance"].neg_(), "negative"),
        (
            "8bit",
            lambda entry: entry["importance"]["scales"].fill_(250),
            "importance of '0' contains",
        ),
        (
            "8bit",
            lambda entry: entry["importance"].update(scales=torch.zeros(3)),
            "scales that do not",
        ),
        (
            "8bit",
            lambda entry: entry["exp_avg"].pop("scales"),
            "no exp_avg of the parameter's shape",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(compact, damage, message):
    optimizer, saved = (
        trained_optimizer(),
        copy.deepcopy(trained_optimizer(compact=compact).state_dict()),
    )
    before = snapshot(optimizer)
    damage(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_codes_follow_a_parameter_that_grows_or_changes_its_layout():
    (param,) = model = random_params((2, 4, 2, 3))
    optimizer = make_optimizer(model)
    optimizer.penalty.consolidate(random_importance(model)), train(optimizer, [0])
    importance = optimizer.penalty.terms["0"].importance
    param.grad, param.data = None, torch.cat([param.data, param.data], 1)
    train(optimizer, [1])
    grown = optimizer.penalty.terms["0"].importance
    torch.testing.assert_close(grown, torch.cat([importance, 0 * importance], 1), rtol=1e-4, atol=0)
    model.to(memory_format=torch.channels_last), train(optimizer, [2])
    assert_same(optimizer.penalty.terms["0"]["importance"], grown.bfloat16())


def test_an_8_bit_penalty_works_with_any_optimizer():
    (param,) = model = random_params((4, 20))
    penalty = lk.Penalty(model, 0.5, compact="8bit")
    penalty.consolidate(random_importance(model))
    param.data += 1
    expected = param.detach() - 0.1 * penalty.terms["0"].importance
    penalty.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    optimizer.step()
    torch.testing.assert_close(param.detach(), expected)
    assert penalty.summary()["0"].importance_share == 1


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="False, True or '8bit', not '4bit'"):
        lk.AdamW(random_params((2, 16)), compact="4bit")
    param, byte = torch.ones(2, 16), torch.ones(2, 16, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match=r"accums\[0\] is uint8"):
        lk.ops.apply_momentum_(param, param.clone(), byte, lr=0.1, momentum=0.9)
    with pytest.raises(RuntimeError, match="needs 2 contiguous uint8 scales"):
        extension.encode_([param], [byte], [byte[0, :1].clone()], "momentum", "auto")
