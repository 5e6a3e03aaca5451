"""What a Trainer can be set up to do and a penalty cannot follow."""

from typing import Any

from transformers import Trainer

from .._compat import peft
from ..optim.penalized import innermost

_IN_HOOKS = ("lomo", "layerwise")  # in the names of optimizers that step in backward


def check(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    if trainer.model_init is not None:
        raise ValueError(
            "model_init replaces the model inside train(), past the penalty; pass model= instead"
        )
    optimizer, factory = innermost(trainer.optimizer), trainer.optimizer_cls_and_kwargs
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    if optimizer is not None or factory:
        name = getattr(factory[0] if factory else type(optimizer), "__name__", "")
    in_backward = getattr(getattr(optimizer, "_in_backward", None), "pending", False)
    if in_backward or any(word in name.lower() for word in _IN_HOOKS):
        raise ValueError(
            f"the optimizer {name!r} steps in hooks of the backward pass, where Trainer neither "
            "clips nor accumulates; choose another optim"
        )
    config = getattr(trainer.model, "config", None)
    scores = type(peft.base_model(trainer.model)).__name__.endswith("ForSequenceClassification")
    problem = getattr(config, "problem_type", None)
    if problem == "regression" or (
        scores and not problem and getattr(config, "num_labels", 0) == 1
    ):
        raise ValueError(
            "a regression model predicts no distribution, so it has no KL; give it an lk.Penalty "
            "of your own, with lk.mas"
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError("DeepSpeed hides the weights from a penalty; use DDP or FSDP2")
    old_fsdp = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if old_fsdp or trainer.is_fsdp_xla_enabled:
        raise ValueError("FSDP1 flattens the weights; set fsdp_config={'version': 2}")
    if max(trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()) > 1:
        raise ValueError(
            "the estimators support DDP and FSDP2, but no tensor or context parallelism"
        )
