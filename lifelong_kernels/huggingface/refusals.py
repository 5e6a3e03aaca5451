"""Refuses the Trainer settings under which the penalty would not be applied correctly."""

from typing import Any

from transformers import Trainer

from .._compat.optimizers import unwrap_optimizer

_IN_HOOKS = ("lomo", "layerwise")  # parts of the names of optimizers that step in backward hooks


def check(trainer: Any) -> None:
    """Raises if `protect` cannot serve this trainer."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    if trainer.model_init is not None:
        raise ValueError(
            "model_init would replace the protected model inside train(); pass model= instead"
        )
    optimizer, factory = unwrap_optimizer(trainer.optimizer), trainer.optimizer_cls_and_kwargs
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    if optimizer is not None or factory:
        name = getattr(factory[0] if factory else type(optimizer), "__name__", "")
    in_backward = getattr(optimizer, "steps_in_backward", False)
    if in_backward or any(word in name.lower() for word in _IN_HOOKS):
        raise ValueError(
            f"the optimizer {name!r} steps in hooks of the backward pass, where Trainer neither "
            "clips nor accumulates; choose another optim"
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError(
            "DeepSpeed is not supported, as it partitions the weights; use DDP or FSDP2"
        )
    old_fsdp = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if old_fsdp or trainer.is_fsdp_xla_enabled:
        raise ValueError("FSDP1 is not supported; set fsdp_config={'version': 2}")
    if max(trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()) > 1:
        raise ValueError(
            "the estimators support DDP and FSDP2, but no tensor or context parallelism"
        )
