"""Low-rank terms by their definition, and weights of every layout to put them on."""

import copy

import torch
from torch import nn

import lifelong_kernels as lk

# Each weight's shape, its entry's leading dimensions (parts, then any experts), and the key of its
# importance. The sizes fill no tile, register or quantization group evenly.
LAYOUTS = {
    "linear": ((53, 37), (1,), "row_importance"),
    "aligned": ((40, 64), (1,), "row_importance"),
    "tied": ((29, 19), (2,), "row_importance"),
    "transposed": ((37, 50), (1,), "column_importance"),
    "experts": ((3, 35, 17), (1, 3), "row_importance"),
    "transposed_experts": ((2, 33, 21), (1, 2), "column_importance"),
    "filters": ((18, 3, 3, 2), (1,), "row_importance"),
    "one_row": ((1, 7), (1,), "row_importance"),
}


def weights_of_each_layout(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    model = nn.Module()
    for name, (shape, _, _) in LAYOUTS.items():
        model.register_parameter(name, nn.Parameter(torch.randn(shape)))
    return model.to(device, dtype)


def random_curvature(seed=0, rank=5):
    """Entries whose largest curvature is about 1. The directions are not orthogonal."""
    generator, curvature = torch.Generator().manual_seed(seed), {}
    for name, (shape, leading, key) in LAYOUTS.items():
        matrix = torch.Size(shape[len(leading) - 1 :])
        rows, width = matrix[0], matrix[1:].numel()
        rows, width = (width, rows) if key == "column_importance" else (rows, width)
        directions = torch.randn(*leading, rank, width, generator=generator) / (2 * width**0.5)
        curvature[name] = {
            "directions": directions,
            key: torch.rand(*leading, rows, generator=generator),
        }
    return curvature


def set_gradients(seed, *models):
    generator = torch.Generator().manual_seed(seed)
    for params in zip(*(model.parameters() for model in models), strict=True):
        grad = torch.randn(params[0].shape, generator=generator).bfloat16()
        for param in params:
            param.grad = grad.to(param, copy=True)


def quadratic_form(entry, change):
    """One entry's value for a change of its weight, in float64."""
    directions = entry["directions"].double().cpu()
    importance = entry.get("row_importance", entry.get("column_importance")).double().cpu()
    rows = change.double().cpu().flatten(importance.dim() - 1)
    rows = rows.mT if "column_importance" in entry else rows
    return (importance * (rows @ directions.mT).square().sum(-1)).sum()


class LowRankInLoss:
    """The penalty under autograd. It keeps every task, with a copy of the weights."""

    def __init__(self, model, strength):
        self.params, self.strength, self.tasks = dict(model.named_parameters()), strength, []

    def consolidate(self, curvature, decay=1.0):
        self.tasks = [(*task, share * decay) for *task, share in self.tasks]
        for name, entry in curvature.items():
            self.tasks.append((self.params[name], self.params[name].detach().clone(), entry, 1.0))

    def __call__(self):
        total = 0
        for param, anchor, entry, share in self.tasks:
            gap = param.double() - anchor.double()
            is_low_rank = isinstance(entry, dict)
            total += share * (
                quadratic_form(entry, gap) if is_low_rank else (entry * gap**2).sum().cpu()
            )
        return self.strength * total


@torch.no_grad()
def move(seed, *models, size=0.25):
    """Adds the same change to each model. Every model ends at the first one's rounded values."""
    generator = torch.Generator().manual_seed(seed)
    for first, *others in zip(*(model.parameters() for model in models), strict=True):
        first.add_(size * torch.randn(first.shape, generator=generator).to(first))
        for other in others:
            other.copy_(first)


def protected_weights(dtype=torch.float32, device="cpu", strength=0.5, tasks=1, **options):
    """A model with a Penalty, and a float64 copy with the LowRankInLoss, both off their anchors."""
    model = weights_of_each_layout(dtype, device)
    twin = copy.deepcopy(model).to("cpu", torch.float64)
    penalty, in_loss = lk.Penalty(model, strength, **options), LowRankInLoss(twin, strength)
    for task in range(tasks):
        for each in penalty, in_loss:
            each.consolidate(random_curvature(task, rank=5 - task))
        move(task, model, twin)
    return model, penalty, twin, in_loss
