"""Forgetting under LoRA with online=True, against a Kronecker term for each task.

    python -m bench lora_online --strength 1

distilgpt2 learns German and then Spanish. During Spanish, the curvature of the base model and that
of German are kept as two parts, or merged into one by `consolidate(online=True)`. The scores are
the KL from the base model on English, and the loss on both languages.

The texts are from Debian's packages fortunes, fortunes-de and fortunes-es, and the model is
downloaded.
"""

import torch

import lifelong_kernels as lk

from ..common import options
from ..common.lora_training import LR, OLD_TEXTS, LoraModel
from ..common.report import Report
from ..common.texts import GERMAN, SPANISH

DAMPING = 0.3


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_csv()
    parser.add_fortunes()
    parser.add_argument("--strength", type=float, default=1.0, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    lora = LoraModel("distilbert/distilgpt2", args.fortunes)
    report = Report(args.csv, lora.model.device)
    base_curvature = lora.curvature(damping=DAMPING)

    def train(language: str, penalty: lk.Penalty | None) -> None:
        lora.train(language, lk.AdamW(lora.params, LR, weight_decay=0, penalty=penalty), seed=0)

    def score(stage: str) -> None:
        report.add(
            stage=stage,
            kl=lora.kl("test"),
            german_loss=lora.loss(GERMAN, "test"),
            spanish_loss=lora.loss(SPANISH, "test"),
        )

    lora.reset(0)
    penalty = lk.Penalty(lora.model, args.strength)
    penalty.consolidate(base_curvature)
    train(GERMAN, penalty)
    score("after German")
    batches = lora.blocks(GERMAN, "train")[: OLD_TEXTS // 2].split(8)
    german_curvature = lk.kronecker(lora.model, batches, forward=lk.causal_lm, damping=DAMPING)
    saved_penalty = penalty.state_dict()
    saved_weights = [param.detach().clone() for param in lora.params]
    for protection in ("unprotected", "two parts", "online"):
        with torch.no_grad():
            torch._foreach_copy_(lora.params, saved_weights)
        penalty.load_state_dict(saved_penalty)
        penalty.consolidate(german_curvature, online=protection == "online")
        train(SPANISH, None if protection == "unprotected" else penalty)
        score(f"then Spanish, {protection}")
