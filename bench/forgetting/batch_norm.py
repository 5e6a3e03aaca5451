"""Forgetting of a ResNet-18 with hold_statistics(), against free BatchNorm statistics.

    python -m bench batch_norm

A ResNet-18 that was pretrained on ImageNet learns MNIST through a new head, with and without a
budget. The old data are random crops of scikit-image's photographs. The weights are downloaded.
The last run has `lk.kronecker`'s low-rank terms in place of the diagonal Fisher.
The runs share one process, so `--workers` has no effect.

Columns:
  terms       "diagonal" or "low-rank"
  held        whether BatchNorm's running statistics are held
  kl          the KL of the ImageNet predictions, on crops that training has not seen
  same_class  the percentage of those crops that keep their predicted class
  digits      the accuracy on MNIST, in percent
"""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skimage import data
from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.transforms import v2

import lifelong_kernels as lk

from ..common import mnist, sweep
from ..common.report import Report

WEIGHTS, SIZE, BATCH, STEPS, LR, BUDGET = "timm/resnet18.a1_in1k", 64, 16, 200, 3e-4, 0.1
PACE: dict[str, Any] = {"every": 4, "probes": 4, "adaptive": True}
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
NORMALIZE = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def random_crops(count: int) -> Tensor:
    crop = v2.RandomResizedCrop(SIZE, scale=(0.05, 1.0))
    images = [torch.tensor(getattr(data, name)()).permute(2, 0, 1) / 255 for name in PHOTOGRAPHS]
    return NORMALIZE(torch.stack([crop(images[n % len(images)]) for n in range(count)]))


def digit_images(rows: Tensor) -> Tensor:
    return NORMALIZE(F.interpolate(rows.view(-1, 1, 28, 28), SIZE).repeat(1, 3, 1, 1))


def pretrained() -> Any:
    model = resnet18()
    model.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    return model.eval()


def main(argv: list[str]) -> None:
    args = sweep.parser(__name__, __doc__, resumes=False).parse_args(argv)
    splits, report = mnist.load(args.data or mnist.download()), Report(args.csv)
    torch.manual_seed(0)
    importance_crops, budget_crops, test_crops = map(random_crops, (256, 256, 512))
    batches = importance_crops.split(16)
    importances = {
        "diagonal": lk.ewc(pretrained(), batches, labels="sampled"),
        "low-rank": lk.kronecker(pretrained(), batches, labels="sampled", damping=0.3),
    }
    cases = [*product(["diagonal"], (None, BUDGET), (False, True)), ("low-rank", BUDGET, True)]
    for terms, kl, hold in cases:
        torch.manual_seed(0)
        model, head = pretrained(), nn.Linear(512, 10)
        digit_model = nn.Sequential(*[*model.children()][:-1], nn.Flatten(), head)
        with torch.no_grad():
            original_classes = model(test_crops).argmax(1)
        penalty = lk.Penalty(model, 0.0)
        penalty.consolidate(importances[terms], floor=0.05, low_rank_floor=0)
        penalty.hold_statistics(hold)
        groups = [{"params": model.parameters()}, {"params": head.parameters(), "lr": 10 * LR}]
        optimizer = lk.AdamW(groups, LR, weight_decay=0, penalty=penalty)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
        meter = lk.Budget(penalty, test_crops.split(64), kl=None)  # only measures
        budget = lk.Budget(penalty, budget_crops.split(32), kl=kl, **PACE) if kl else None
        digit_model.train()
        for chosen in torch.randperm(len(splits.train[0]))[: STEPS * BATCH].split(BATCH):
            x, y = (part[chosen] for part in splits.train)
            F.cross_entropy(digit_model(digit_images(x)), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if budget:
                budget.step()
        if budget:
            budget.enforce()
        x, y = (part[:2000] for part in splits.test)
        report.add(
            terms=terms,
            budget=kl,
            held=hold,
            kl=meter.measure(),
            same_class=mnist.accuracy(model.eval(), [(test_crops, original_classes)]),
            digits=mnist.accuracy(
                digit_model.eval(), [*zip(digit_images(x).split(100), y.split(100), strict=True)]
            ),
        )
