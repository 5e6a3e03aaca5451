"""What `online=True` loses: a model learns German and then Spanish, with one part or with two."""

import argparse
from pathlib import Path

import torch

import lifelong_kernels as lk

from ..common.lora_training import SPLITS, TEXTS, Lab
from ..common.texts import FORTUNES
from .lora import LR, TASKS


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strength", type=float, default=1.0)
    strength, (first, second) = parser.parse_args(argv).strength, TASKS.values()
    lab = Lab("distilbert/distilgpt2", FORTUNES / "cookie")
    base = lab.curvature(damping=0.3)

    def learn(path: Path, penalty: lk.Penalty | None) -> None:
        lab.train(path, lk.AdamW(lab.params, LR, weight_decay=0, penalty=penalty), seed=0)

    def show(label: str) -> None:
        losses = (f"{lab.loss(path, 'test'):9.3f}" for path in (first, second))
        print(f"{label:24}{lab.kl('test'):9.3f}", *losses, flush=True)

    lab.reset(0)
    penalty = lk.Penalty(lab.model, strength)
    penalty.consolidate(base)
    learn(first, penalty)
    print(f"{'':24}{'KL':>9} {'German':>9} {'Spanish':>9}")
    show("after German")
    blocks = lab.blocks(first)[SPLITS["test"].stop :][: TEXTS // 2]
    task = lk.kronecker(lab.model, blocks.split(8), forward=lk.causal_lm, damping=0.3)
    saved, weights = penalty.state_dict(), [param.detach().clone() for param in lab.params]
    for label, online in ("unprotected", None), ("two parts", False), ("online", True):
        with torch.no_grad():
            torch._foreach_copy_(lab.params, weights)
        penalty.load_state_dict(saved)
        penalty.consolidate(task, online=bool(online))
        learn(second, None if online is None else penalty)
        show(f"then Spanish, {label}")
