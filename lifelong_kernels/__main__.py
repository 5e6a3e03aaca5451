"""`python -m lifelong_kernels`: which back ends run here, whether they are right, and how fast."""

import sys
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from . import SGD, AdamW, Penalty
from .registry import _C
from .timing import Action, interleaved

NESTEROV: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "nesterov": True}
TIMED_SHAPES = [(1024, 1024), (1024,)] * 24


def back_ends() -> list[tuple[str, str]]:
    found = [("cpu", "native")]
    if torch.cuda.is_available():
        found += [("cuda", "native")] if _C.cuda_architectures else []
        found += [("cuda", "triton")] if find_spec("triton") else []
    return found


def problem(shapes: list[tuple[int, ...]], device: str) -> tuple[nn.ParameterList, Penalty]:
    """Weights with gradients, one unit away from their anchor."""
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape, device=device) for shape in shapes)
    penalty = Penalty(model, 1.0)
    penalty.consolidate({name: torch.rand_like(p) for name, p in model.named_parameters()})
    for param in model:
        param.data += 1
        param.grad = torch.randn_like(param)
    return model, penalty


def in_pytorch(
    model: nn.ParameterList, penalty: Penalty, optimizer: torch.optim.Optimizer, autograd: bool
) -> Action:
    terms = [
        (model[int(name)], term.importance, term.anchor) for name, term in penalty.terms.items()
    ]

    def step() -> None:
        if autograd:
            torch.stack([(b * (p - anchor) ** 2).sum() for p, b, anchor in terms]).sum().backward()
        else:
            for p, b, anchor in terms:
                p.grad.addcmul_(b, p.detach() - anchor, value=2)
        optimizer.step()

    return step


def largest_error(device: str, backend: str) -> float:
    errors = []
    for ours, theirs, settings in (
        (SGD, torch.optim.SGD, NESTEROV),
        (AdamW, torch.optim.AdamW, {}),
    ):
        (model, penalty), (twin, twin_penalty) = (
            problem([(3,), (300, 70)], device) for _ in range(2)
        )
        optimizer = ours(model, **settings, penalty=penalty, backend=backend)
        reference = in_pytorch(twin, twin_penalty, theirs(twin, **settings), autograd=True)
        for _ in range(3):
            for param, other in zip(model, twin, strict=True):
                other.grad = param.grad.clone()
            optimizer.step()
            reference()
        errors += [(a - b).abs().max() for a, b in zip(model, twin, strict=True)]
    return torch.stack(errors).max().item()


def show_times(device: str, backends: list[str]) -> None:
    model, penalty = problem(TIMED_SHAPES, device)
    stock = torch.optim.SGD(model, **NESTEROV, fused=True)
    steps: dict[str, Action] = {
        f"lk.SGD, {backend}": SGD(model, **NESTEROV, penalty=penalty, backend=backend).step
        for backend in backends
    }
    steps["PyTorch, addcmul_ and fused SGD"] = in_pytorch(model, penalty, stock, autograd=False)
    steps["PyTorch, penalty in the loss"] = in_pytorch(model, penalty, stock, autograd=True)
    times = interleaved(steps, torch.device(device), rounds=7)
    print(f"\nNesterov + penalty on {device}, {sum(p.numel() for p in model) / 1e6:.0f} M weights:")
    ours = next(iter(times.values())).total
    for name, time in times.items():
        print(f"  {name:32} {time.total:8.2f} ms {time.total / ours:6.1f}x")


def main() -> int:
    architectures = ", ".join(f"sm_{number}" for number in _C.cuda_architectures.split())
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"CPU kernels: {_C.instruction_set()}")
    print(f"CUDA kernels: {architectures or 'not built'}")
    print(f"Triton: {'installed' if find_spec('triton') else 'not installed'}")
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}\n")
    good, found = True, back_ends()
    for device, backend in found:
        error = largest_error(device, backend)
        good &= error < 1e-5
        print(
            f"{backend} on {device}: {'ok' if error < 1e-5 else 'WRONG'}, {error:.1e} from PyTorch"
        )
    for device in dict(found):
        show_times(device, [backend for where, backend in found if where == device])
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
