"""Times the estimators beside every exact peer, after checking that the results agree.

`ms` is for one batch, with set-up included. `ratio` is a row's time over ours. `peak_mb` includes
the result, whose size is `result_mb`. A peer that cannot run a model is left out, with its error.
"""

import copy
import warnings
from fnmatch import fnmatch
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved

from ..common import machine, report
from ..common.models import WORKLOADS, Batch, Logits, summed_loss

Sums = list[Tensor]
SLICES = 100
STEP = "forward + backward"


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def objective(method: str, output: Tensor, targets: Tensor) -> Tensor:
    return summed_loss(output, targets) if method == "ewc" else output.square().sum()


def ours(model: nn.Module, data: list[Batch], method: str) -> Sums:
    return list(getattr(lk, method)(model, data, forward=lambda m, b: (m(b[0]), b[1])).values())


def ordinary(model: nn.Module, data: list[Batch], method: str) -> Sums:
    for x, y in data:
        summed_loss(model(x), y).backward()
        model.zero_grad()
    return []


def mean(sums: Sums, data: list[Batch]) -> Sums:
    return [total.div_(sum(len(x) for x, _ in data)) for total in sums]


def summed_powers(method: str, grads: Tensor) -> Tensor:
    """In place, which spares the peers a second tensor of samples x weights."""
    return (grads.square_() if method == "ewc" else grads.abs_()).sum(0)


def loop(model: nn.Module, data: list[Batch], method: str) -> Sums:
    params = list(trainable(model).values())
    sums = [torch.zeros_like(param) for param in params]
    for x, y in data:
        for sample, target in zip(x.split(1), y.split(1), strict=True):
            grads = list(torch.autograd.grad(objective(method, model(sample), target), params))
            if method == "ewc":
                torch._foreach_addcmul_(sums, grads, grads)
            else:
                torch._foreach_abs_(grads)
                torch._foreach_add_(sums, grads)
    return mean(sums, data)


def vmap(model: nn.Module, data: list[Batch], method: str) -> Sums:
    params = {name: param.detach() for name, param in trainable(model).items()}

    def one(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return objective(method, torch.func.functional_call(model, params, x[None]), y[None])

    sums = [torch.zeros_like(param) for param in params.values()]
    for x, y in data:
        grads = torch.func.vmap(torch.func.grad(one), (None, 0, 0))(params, x, y)
        for total, grad in zip(sums, grads.values(), strict=True):
            total += summed_powers(method, grad)
    return mean(sums, data)


@cache
def _extended(model: nn.Module) -> Any:
    from backpack import extend

    twin = copy.deepcopy(model)
    if isinstance(model, Logits):
        for owner in {name.rpartition(".")[0] for name in trainable(twin)}:
            if not isinstance(layer := twin.get_submodule(owner), nn.Linear | nn.Embedding):
                raise NotImplementedError("it has no rules for Hugging Face's own layers")
            extend(layer)
        return twin
    for module in twin.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
    # Its converter rewrites residual connections, which its hooks cannot follow.
    return extend(twin, use_converter=not isinstance(model, nn.Sequential)).eval()


def with_backpack(model: nn.Module, data: list[Batch], method: str) -> Sums:
    from backpack import backpack, extensions

    extended = _extended(model)
    params: Any = trainable(extended).values()  # BackPACK gives them attributes
    sums = [torch.zeros_like(param) for param in params]
    # On sequences, its own sum of squares is several times slower than squaring its gradients.
    summed = method == "ewc" and not isinstance(model, Logits)
    for x, y in data:
        with backpack(extensions.SumGradSquared() if summed else extensions.BatchGrad()):
            objective(method, extended(x), y).backward()
        for total, p in zip(sums, params, strict=True):
            total += p.sum_grad_squared if summed else summed_powers(method, p.grad_batch)
        extended.zero_grad()
    return mean(sums, data)


def loop_over_slices(model: nn.Module, data: list[Batch], method: str) -> Sums:
    """One forward pass over all the data, whose graph serves every slice."""
    params = list(trainable(model).values())
    phi = torch.cat([model(x) for x, _ in data]).mean(0)
    sums = [torch.zeros_like(param) for param in params]
    # Random rotations of the basis: random unit vectors, whose mean is the limit that we compute.
    bases = torch.linalg.qr(torch.randn(SLICES // len(phi), len(phi), len(phi))).Q.flatten(0, 1)
    for direction in F.normalize(bases).to(phi):
        grads = torch.autograd.grad(direction @ phi, params, retain_graph=True)
        torch._foreach_addcmul_(sums, grads, grads, 1 / SLICES)
    return sums


def distance(actual: Sums, expected: Sums) -> float:
    flat = [torch.cat([tensor.flatten() for tensor in sums]) for sums in (actual, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


def runnable(
    model: nn.Module, data: list[Batch], method: str, skip: list[str]
) -> dict[str, partial[Sums]]:
    peers = {"loop": loop, "vmap": vmap, "BackPACK": with_backpack}
    found = {"lk": partial(ours, model, data, method), STEP: partial(ordinary, model, data, method)}
    expected = ours(model, data[:1], method)
    for name, peer in (
        {"loop over slices": loop_over_slices} if method == "scp" else peers
    ).items():
        if any(fnmatch(name, pattern) for pattern in skip):
            continue
        try:
            actual = peer(model, data[:1], method)
        except (RuntimeError, NotImplementedError, AttributeError, ImportError) as error:
            print(f"{name} cannot run this: {str(error).splitlines()[0][:100]}")
            continue
        if distance(actual, expected) > 1e-3:
            raise SystemExit(f"{name} disagrees with ours by {distance(actual, expected):.1e}")
        found[name] = partial(peer, model, data, method)
    return found


def main(argv: list[str]) -> None:
    parser = report.parser(__doc__, "importance", rounds=3)
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--methods", nargs="+", default=["ewc", "mas", "scp"])
    parser.add_argument("--skip", nargs="+", default=[], help="peers")
    parser.add_argument("--batches", type=int, help="instead of each model's own number")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore", UserWarning)  # the peers' notes on hooks and slow fallbacks
    torch.backends.cudnn.allow_tf32 = False  # or no two contenders would agree
    out = report.Report(args.csv, args.device)
    for name in args.models:
        torch.manual_seed(0)
        workload = WORKLOADS[name]
        model = workload.model().to(args.device).eval()
        draws = (workload.batch() for _ in range(args.batches or workload.batches))
        data = [(x.to(args.device), y.to(args.device)) for x, y in draws]
        for method in args.methods:
            if method == "scp" and name not in ("mlp", "cnn"):
                continue
            runs = runnable(model, data, method, args.skip)
            times = interleaved(runs, args.device, args.rounds)
            for contender, time in times.items():
                briefly = partial(runs[contender].func, model, data[:2], method)  # peaks as high
                out.add(
                    model=name,
                    method=method,
                    contender=contender,
                    ms=time.total / len(data),
                    ratio=time.total / times["lk"].total,
                    peak_mb=machine.peak_megabytes(briefly, args.device),
                    result_mb=sum(param.nbytes for param in trainable(model).values()) / 1e6,
                )
