"""A ResNet-18 that was pretrained on ImageNet learns MNIST, with and without its statistics held.

Old data are random crops of scikit-image's photographs. The digits get a head of their own.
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

from ..common import mnist
from ..common.report import Report

WEIGHTS, SIZE, BATCH, STEPS, LR, BUDGET = "timm/resnet18.a1_in1k", 64, 16, 200, 3e-4, 0.1
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")
NORMALIZED = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def crops(count: int) -> Tensor:
    crop = v2.RandomResizedCrop(SIZE, scale=(0.05, 1.0))
    images = [torch.tensor(getattr(data, name)()).permute(2, 0, 1) / 255 for name in PHOTOGRAPHS]
    return NORMALIZED(torch.stack([crop(images[n % len(images)]) for n in range(count)]))


def digits(rows: Tensor) -> Tensor:
    return NORMALIZED(F.interpolate(rows.view(-1, 1, 28, 28), SIZE).repeat(1, 3, 1, 1))


def pretrained() -> Any:
    model = resnet18()
    model.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
    return model.eval()


def main(argv: list[str]) -> None:
    args = mnist.parser(__doc__, "batch_norm").parse_args(argv)
    splits, report = mnist.load(args.data or mnist.fetch()), Report(args.csv, torch.device("cpu"))
    torch.manual_seed(0)
    estimated, held_out, tested = crops(256), crops(256), crops(512)
    importance = lk.ewc(pretrained(), estimated.split(16), labels="sampled")
    for kl, hold in product((None, BUDGET), (False, True)):
        torch.manual_seed(0)
        model, head = pretrained(), nn.Linear(512, 10)
        learner = nn.Sequential(*[*model.children()][:-1], nn.Flatten(), head)
        with torch.no_grad():
            before = model(tested).argmax(1)
        penalty = lk.Penalty(model, 0.0)
        penalty.consolidate(importance, floor=0.05)
        penalty.hold_statistics(hold)
        groups = [{"params": model.parameters()}, {"params": head.parameters(), "lr": 10 * LR}]
        optimizer = lk.AdamW(groups, LR, weight_decay=0, penalty=penalty)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
        meter = lk.Budget(penalty, tested.split(64), kl=None)
        budget = kl and lk.Budget(penalty, held_out.split(32), kl=kl)
        learner.train()
        for chosen in torch.randperm(len(splits.train[0]))[: STEPS * BATCH].split(BATCH):
            x, y = (part[chosen] for part in splits.train)
            F.cross_entropy(learner(digits(x)), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if budget:
                budget.step()
        x, y = (part[:2000] for part in splits.test)
        report.add(
            budget=kl or "",
            held=hold,
            kl=meter.measure(),
            same_class=mnist.accuracy(model.eval(), [(tested, before)]),
            digits=mnist.accuracy(
                learner.eval(), [*zip(digits(x).split(100), y.split(100), strict=True)]
            ),
        )
