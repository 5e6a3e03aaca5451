"""`python -m lifelong_kernels`: checks and times each back end that can run on this machine."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from . import SGD, AdamW, Penalty
from ._native.extension import _C
from .timing import Action, interleaved, ratio

NESTEROV: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "nesterov": True}
CHECKED_SHAPES = [(3,), (300, 70), (70, 32)]
TIMED_LAYERS = {"cpu": 24, "cuda": 128}  # of a million weights each, to be far larger than a cache
BYTES_MOVED = 28  # for each weight, by a Nesterov step with the penalty
# Pairs of dtype and `compact`. Only a few, because Triton compiles kernels for each.
STORAGES = [(torch.float32, False), *((torch.bfloat16, c) for c in (False, True, "8bit"))]


def unavailable_reasons() -> dict[tuple[str, str], str]:
    """For each (device, back end), why it cannot run here, or "" if it can."""
    reasons = {("cpu", "native"): ""}
    if torch.cuda.is_available():
        reasons["cuda", "native"] = _C.cuda_unavailable_reason(torch.cuda.current_device())
        reasons["cuda", "triton"] = "" if find_spec("triton") else "Triton is not installed"
    return reasons


def make_problem(shapes: list[Any], device: str, dtype: torch.dtype, **options: Any) -> Penalty:
    """A penalty whose weights have gradients and lie 1 from their anchor. Device-independent."""
    generator = torch.Generator().manual_seed(0)
    distinct = dict.fromkeys(shapes)
    drawn = {shape: torch.randn(3, *shape, generator=generator, device="cpu") for shape in distinct}
    model = nn.ParameterList(drawn[shape][0].to(device, dtype, copy=True) for shape in shapes)
    penalty = Penalty(model, 1.0, **options)
    penalty.consolidate({name: drawn[p.shape][1].abs() for name, p in model.named_parameters()})
    for param in model:
        param.data += 1
        param.grad = drawn[param.shape][2].to(param, copy=True)
    return penalty


def pytorch_step(penalty: Penalty, optimizer: torch.optim.Optimizer, autograd: bool) -> Action:
    """A penalized step in plain PyTorch: through autograd, or by adding to `.grad` directly."""
    terms = [(p, term.importance, term.anchor) for p, term in penalty.term_set().diagonal.items()]

    def step() -> None:
        if autograd:
            torch.stack([(b * (p - anchor) ** 2).sum() for p, b, anchor in terms]).sum().backward()
        else:
            for p, b, anchor in terms:
                p.grad.addcmul_(b, p.detach() - anchor, value=2)  # type: ignore[union-attr]
        optimizer.step()

    return step


def flat_weights(penalty: Penalty) -> Tensor:
    return torch.cat([param.detach().flatten().cpu() for param in penalty.model.parameters()])


def error_from_pytorch() -> float:
    """The largest difference in a weight between our CPU optimizers and torch.optim's."""
    errors = []
    for fused, stock, settings in (SGD, torch.optim.SGD, NESTEROV), (AdamW, torch.optim.AdamW, {}):
        ours, theirs = (make_problem(CHECKED_SHAPES, "cpu", torch.float32) for _ in range(2))
        optimizer = fused(ours.model.parameters(), **settings, penalty=ours)
        stock_optimizer = stock(theirs.model.parameters(), **settings)
        reference_step = pytorch_step(theirs, stock_optimizer, autograd=True)
        for _ in range(3):
            for param, twin in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
                twin.grad = param.grad.clone()  # type: ignore[union-attr]
            optimizer.step()
            reference_step()
        errors.append((flat_weights(ours) - flat_weights(theirs)).abs().max())
    return torch.stack(errors).max().item()


def trained_weights(device: str, backend: str) -> Tensor:
    """The weights after a task with SGD and then one with AdamW, for each of STORAGES."""
    results = []
    for dtype, compact in STORAGES:
        options: dict[str, Any] = {"compact": compact, "backend": backend}
        penalty = make_problem(CHECKED_SHAPES, device, dtype, **options)
        for fused, settings in (SGD, NESTEROV), (AdamW, {}):
            optimizer = fused(penalty.model.parameters(), **settings, penalty=penalty, **options)
            for _ in range(3):
                optimizer.step()
            named = penalty.model.named_parameters()
            penalty.consolidate({name: p.detach().float().abs() * 100 for name, p in named})
        results.append(flat_weights(penalty).float())
    return torch.cat(results)


def check_results(device: str, backend: str) -> tuple[bool, str]:
    """Compares the native CPU back end with PyTorch, and any other with the native CPU one."""
    if (device, backend) == ("cpu", "native"):
        error = error_from_pytorch()
        return error < 1e-5, f"{error:.1e} from PyTorch"
    try:
        mismatches = trained_weights(device, backend) != trained_weights("cpu", "native")
    except RuntimeError as error:
        return False, str(error)
    if count := int(mismatches.sum()):
        return False, f"{count} weights differ from the CPU's"
    return True, "the CPU's bits"


def show_times(device: str, backends: list[str]) -> None:
    penalty = make_problem([(1024, 1024), (1024,)] * TIMED_LAYERS[device], device, torch.float32)
    params = [*penalty.model.parameters()]
    count, stock = sum(map(Tensor.numel, params)), torch.optim.SGD(params, **NESTEROV, fused=True)
    source, target = torch.rand(2, 2 * count, device=device)
    ours = {b: SGD(params, **NESTEROV, penalty=penalty, backend=b) for b in backends}
    steps: dict[str, Action] = {f"lk.SGD, {backend}": sgd.step for backend, sgd in ours.items()}
    steps["PyTorch, addcmul_ and fused SGD"] = pytorch_step(penalty, stock, autograd=False)
    steps["PyTorch, penalty in the loss"] = pytorch_step(penalty, stock, autograd=True)
    steps["copy"] = lambda: target.copy_(source)
    times = interleaved(steps, torch.device(device), rounds=7)
    copy_rate = 2 * source.nbytes / times.pop("copy").device
    print(f"\nNesterov + penalty on {device}, {count / 1e6:.0f} M weights:")
    for name, time in times.items():
        share = f"{BYTES_MOVED * count / time.device / copy_rate:.0%} of the copy rate"
        note = share if name.startswith("lk") else ratio(time, next(iter(times.values())))
        print(f"  {name:32} {time.total:8.2f} ms   {note}")
    print(f"  A copy moves {copy_rate / 1e6:.0f} GB/s.")


def main() -> int:
    architectures = ", ".join(f"sm_{number}" for number in _C.cuda_architectures.split())
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"CPU kernels: {_C.instruction_set()}")
    print(f"CUDA kernels: {architectures or 'not built'}")
    print(f"Triton: {'installed' if find_spec('triton') else 'not installed'}")
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}\n")
    correct: dict[str, list[str]] = {}
    failures = 0
    for (device, backend), reason in unavailable_reasons().items():
        if reason:
            print(f"{backend} on {device}: cannot run, {reason}")
            continue
        passed, detail = check_results(device, backend)
        print(f"{backend} on {device}: {'ok' if passed else 'WRONG'}, {detail}", flush=True)
        failures += not passed
        if passed:
            correct.setdefault(device, []).append(backend)
    for device, backends in correct.items():
        show_times(device, backends)
    return min(failures, 1)


if __name__ == "__main__":
    raise SystemExit(main())
