"""Time of EWC, MAS and SCP, against a loop over samples, vmap and BackPACK.

    python -m bench importance --models mlp cnn --methods ewc

Every peer computes the exact importance, and must agree with ours before it is timed. A peer that
cannot run a model is left out, and its error is printed. An ordinary forward and backward pass is
timed too. SCP runs only on mlp and cnn, against a loop over its slices.

Columns:
  ms         the time for one batch, set-up included
  ratio      the contender's time over ours
  peak_mb    the peak of tensor memory, the result included
  result_mb  the size of the result
"""

import copy
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved

from ..common import machine, models, options
from ..common.models import Batch, Logits, random_images, random_tokens, summed_loss
from ..common.report import Report

Importance = list[Tensor]  # a tensor for each trainable parameter
SCP_SLICES = 100


class Workload(NamedTuple):
    make_model: Callable[[], nn.Module]
    make_batch: Callable[[], Batch]
    batches: int


WORKLOADS = {
    "mlp": Workload(
        partial(models.mlp, 784, 1024, 512, 256, 10), partial(random_images, 128, 784), 32
    ),
    "cnn": Workload(models.cnn, partial(random_images, 128, 3, 32, 32), 8),
    "resnet18": Workload(models.resnet18, partial(random_images, 32, 3, 96, 96), 8),
    "gpt2": Workload(partial(models.gpt2, 6), partial(random_tokens, 50257, 8, 64), 4),
    "llama": Workload(models.llama, partial(random_tokens, 8000, 16, 64), 8),
    "lora": Workload(models.llama_with_lora, partial(random_tokens, 8000, 16, 64), 8),
    "mixtral": Workload(models.mixtral, partial(random_tokens, 8000, 16, 64), 4),
}


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def objective(method: str, output: Tensor, targets: Tensor) -> Tensor:
    """Returns the scalar whose per-sample gradients define EWC's or MAS's importance."""
    return summed_loss(output, targets) if method == "ewc" else output.square().sum()


def ours(model: nn.Module, data: list[Batch], method: str) -> Importance:
    return list(getattr(lk, method)(model, data, forward=lambda m, b: (m(b[0]), b[1])).values())


def forward_backward(model: nn.Module, data: list[Batch], method: str) -> Importance:
    for x, y in data:
        summed_loss(model(x), y).backward()
        model.zero_grad()
    return []


def divide_by_samples(sums: Importance, data: list[Batch]) -> Importance:
    return [total.div_(sum(len(x) for x, _ in data)) for total in sums]


def reduce_over_samples(method: str, grads: Tensor) -> Tensor:
    """Sums the squares (EWC) or absolute values (MAS) of per-sample gradients.

    Working in place spares the peers a second tensor of samples x weights.
    """
    return (grads.square_() if method == "ewc" else grads.abs_()).sum(0)


def loop_over_samples(model: nn.Module, data: list[Batch], method: str) -> Importance:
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
    return divide_by_samples(sums, data)


def with_vmap(model: nn.Module, data: list[Batch], method: str) -> Importance:
    params = {name: param.detach() for name, param in trainable(model).items()}

    def sample_objective(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return objective(method, torch.func.functional_call(model, params, x[None]), y[None])

    sums = [torch.zeros_like(param) for param in params.values()]
    for x, y in data:
        grads = torch.func.vmap(torch.func.grad(sample_objective), (None, 0, 0))(params, x, y)
        for total, grad in zip(sums, grads.values(), strict=True):
            total += reduce_over_samples(method, grad)
    return divide_by_samples(sums, data)


@cache
def backpack_copy(model: nn.Module) -> Any:
    """Returns a copy of the model with BackPACK's hooks."""
    from backpack import extend

    model_copy = copy.deepcopy(model)
    if isinstance(model, Logits):
        for layer_name in {name.rpartition(".")[0] for name in trainable(model_copy)}:
            layer = model_copy.get_submodule(layer_name)
            if not isinstance(layer, nn.Linear | nn.Embedding):
                raise NotImplementedError("BackPACK has no rules for Hugging Face's layers")
            extend(layer)
        return model_copy
    for module in model_copy.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
    # BackPACK's hooks cannot follow residual connections, so its converter must rewrite them.
    return extend(model_copy, use_converter=not isinstance(model, nn.Sequential)).eval()


def with_backpack(model: nn.Module, data: list[Batch], method: str) -> Importance:
    from backpack import backpack, extensions

    extended = backpack_copy(model)
    params: Any = trainable(extended).values()  # BackPACK stores its results on these
    sums = [torch.zeros_like(param) for param in params]
    # On sequences, SumGradSquared is several times slower than squaring the result of BatchGrad.
    sum_squares = method == "ewc" and not isinstance(model, Logits)
    for x, y in data:
        with backpack(extensions.SumGradSquared() if sum_squares else extensions.BatchGrad()):
            objective(method, extended(x), y).backward()
        for total, p in zip(sums, params, strict=True):
            if sum_squares:
                total += p.sum_grad_squared
            else:
                total += reduce_over_samples(method, p.grad_batch)
        extended.zero_grad()
    return divide_by_samples(sums, data)


def loop_over_slices(model: nn.Module, data: list[Batch], method: str) -> Importance:
    """SCP with one forward pass over all the data, and a backward pass for each slice."""
    params = list(trainable(model).values())
    mean_output = torch.cat([model(x) for x, _ in data]).mean(0)
    sums = [torch.zeros_like(param) for param in params]
    # The slices are the rows of random orthogonal matrices. The mean over such slices equals the
    # limit for infinitely many slices, which is what `lk.scp` computes.
    width = len(mean_output)
    bases = torch.linalg.qr(torch.randn(SCP_SLICES // width, width, width)).Q.flatten(0, 1)
    for direction in F.normalize(bases).to(mean_output):
        grads = torch.autograd.grad(direction @ mean_output, params, retain_graph=True)
        torch._foreach_addcmul_(sums, grads, grads, 1 / SCP_SLICES)
    return sums


def relative_error(actual: Importance, expected: Importance) -> float:
    flat = [torch.cat([tensor.flatten() for tensor in sums]) for sums in (actual, expected)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


def checked_contenders(
    model: nn.Module, data: list[Batch], method: str, skip: list[str]
) -> dict[str, Callable[..., Importance]]:
    """Returns our estimator, an ordinary pass, and the peers that can run the model.

    Exits if a peer's result on the first batch differs from ours.
    """
    peers = {"loop": loop_over_samples, "vmap": with_vmap, "BackPACK": with_backpack}
    if method == "scp":
        peers = {"loop over slices": loop_over_slices}
    contenders: dict[str, Callable[..., Importance]] = {
        "lk": ours,
        "forward + backward": forward_backward,
    }
    expected = ours(model, data[:1], method)
    for name, peer in peers.items():
        if any(fnmatch(name, pattern) for pattern in skip):
            continue
        try:
            actual = peer(model, data[:1], method)
        except (RuntimeError, NotImplementedError, AttributeError, ImportError) as error:
            print(f"{name} cannot run this: {str(error).splitlines()[0][:100]}")
            continue
        if (difference := relative_error(actual, expected)) > 1e-3:
            raise SystemExit(f"{name} disagrees with ours by {difference:.1e}")
        contenders[name] = peer
    return contenders


def main(argv: list[str]) -> None:
    parser = options.timing_parser(__name__, __doc__, rounds=3)
    parser.add_subset("--models", list(WORKLOADS))
    parser.add_subset("--methods", ["ewc", "mas", "scp"])
    parser.add_skip("BackPACK")
    parser.add_argument("--batches", type=int, help="how many (default: 4 to 32, by model)")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore", UserWarning)  # peers warn of hooks and slow fallbacks
    torch.backends.cudnn.allow_tf32 = False  # with TF32, no two contenders would agree
    report = Report(args.csv, args.device)
    for name in args.models:
        torch.manual_seed(0)
        workload = WORKLOADS[name]
        model = workload.make_model().to(args.device).eval()
        batches = (workload.make_batch() for _ in range(args.batches or workload.batches))
        data = [(x.to(args.device), y.to(args.device)) for x, y in batches]
        for method in args.methods:
            if method == "scp" and name not in ("mlp", "cnn"):
                continue
            contenders = checked_contenders(model, data, method, args.skip)
            actions = {key: partial(run, model, data, method) for key, run in contenders.items()}
            times = interleaved(actions, args.device, args.rounds)
            for contender, time in times.items():
                # Two batches reach the same peak as all of them.
                two_batches = partial(contenders[contender], model, data[:2], method)
                report.add(
                    model=name,
                    method=method,
                    contender=contender,
                    ms=time.total / len(data),
                    ratio=time.total / times["lk"].total,
                    peak_mb=machine.peak_megabytes(two_batches, args.device),
                    result_mb=sum(param.nbytes for param in trainable(model).values()) / 1e6,
                )
