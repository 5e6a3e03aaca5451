"""`python -m lifelong_kernels`: which back ends run here, whether they are right, and how fast."""

import sys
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
# Few, because Triton compiles a kernel for each.
STORAGES = (
    (torch.float32, False),
    (torch.bfloat16, False),
    (torch.bfloat16, True),
    (torch.bfloat16, "8bit"),
)


def obstacles() -> dict[tuple[str, str], str]:
    """For each device and back end, why it cannot run here, or nothing."""
    found = {("cpu", "native"): ""}
    if torch.cuda.is_available():
        found["cuda", "native"] = _C.cuda_unavailable_reason(torch.cuda.current_device())
        found["cuda", "triton"] = "" if find_spec("triton") else "Triton is not installed"
    return found


def problem(
    shapes: list[Any], device: str, dtype: torch.dtype = torch.float32, **options: Any
) -> Penalty:
    """Weights with gradients, one unit away from their anchor, and the same on every device."""
    generator = torch.Generator().manual_seed(0)
    drawn = {shape: torch.randn(3, *shape, generator=generator) for shape in dict.fromkeys(shapes)}
    model = nn.ParameterList(drawn[shape][0].to(device, dtype, copy=True) for shape in shapes)
    penalty = Penalty(model, 1.0, **options)
    penalty.consolidate({name: drawn[p.shape][1].abs() for name, p in model.named_parameters()})
    for param in model:
        param.data += 1
        param.grad = drawn[param.shape][2].to(param, copy=True)
    return penalty


def in_pytorch(penalty: Penalty, optimizer: torch.optim.Optimizer, autograd: bool) -> Action:
    terms = [(p, term.importance, term.anchor) for p, term in penalty.follow().items()]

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
    errors = []
    for ours, theirs, settings in (SGD, torch.optim.SGD, NESTEROV), (AdamW, torch.optim.AdamW, {}):
        own, twin = (problem(CHECKED_SHAPES, "cpu") for _ in range(2))
        optimizer = ours(own.model.parameters(), **settings, penalty=own)
        reference = in_pytorch(twin, theirs(twin.model.parameters(), **settings), autograd=True)
        for _ in range(3):
            for param, other in zip(own.model.parameters(), twin.model.parameters(), strict=True):
                other.grad = param.grad.clone()  # type: ignore[union-attr]
            optimizer.step()
            reference()
        errors.append((flat_weights(own) - flat_weights(twin)).abs().max())
    return torch.stack(errors).max().item()


def results(device: str, backend: str) -> Tensor:
    """The weights after both optimizers have learnt two tasks, in each storage."""
    found = []
    for dtype, compact in STORAGES:
        options: dict[str, Any] = {"compact": compact, "backend": backend}
        penalty = problem(CHECKED_SHAPES, device, dtype, **options)
        for kind, settings in (SGD, NESTEROV), (AdamW, {}):
            optimizer = kind(penalty.model.parameters(), **settings, penalty=penalty, **options)
            for _ in range(3):
                optimizer.step()
            named = penalty.model.named_parameters()
            penalty.consolidate({name: p.detach().float().abs() * 100 for name, p in named})
        found.append(flat_weights(penalty).float())
    return torch.cat(found)


def verdict(device: str, backend: str) -> tuple[bool, str]:
    if (device, backend) == ("cpu", "native"):
        error = error_from_pytorch()
        return error < 1e-5, f"{error:.1e} from PyTorch"
    try:
        different = int((results(device, backend) != results("cpu", "native")).sum())
    except RuntimeError as error:
        return False, str(error)
    return (
        not different,
        f"{different} weights differ from the CPU's" if different else "the CPU's bits",
    )


def show_times(device: str, backends: list[str]) -> None:
    penalty = problem([(1024, 1024), (1024,)] * TIMED_LAYERS[device], device)
    params = [*penalty.model.parameters()]
    count, stock = sum(map(Tensor.numel, params)), torch.optim.SGD(params, **NESTEROV, fused=True)
    source, target = torch.rand(2, 2 * count, device=device)
    steps: dict[str, Action] = {
        **{
            f"lk.SGD, {b}": SGD(params, **NESTEROV, penalty=penalty, backend=b).step
            for b in backends
        },
        "PyTorch, addcmul_ and fused SGD": in_pytorch(penalty, stock, autograd=False),
        "PyTorch, penalty in the loss": in_pytorch(penalty, stock, autograd=True),
        "copy": lambda: target.copy_(source),
    }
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
    right: dict[str, list[str]] = {}
    wrong = 0
    for (device, backend), obstacle in obstacles().items():
        if obstacle:
            print(f"{backend} on {device}: cannot run, {obstacle}")
            continue
        good, detail = verdict(device, backend)
        print(f"{backend} on {device}: {'ok' if good else 'WRONG'}, {detail}", flush=True)
        wrong += not good
        if good:
            right.setdefault(device, []).append(backend)
    for device, backends in right.items():
        show_times(device, backends)
    return min(wrong, 1)


if __name__ == "__main__":
    sys.exit(main())
