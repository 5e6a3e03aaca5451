"""`protect`, and the methods of Trainer that it overrides."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from .._compat.modules import unwrap
from .._compat.optimizers import unwrap_optimizer
from .._native.quantization import Compact
from ..budget.core import check_budget
from ..execution import Forward
from ..importance import declared_likelihood
from ..optim import AdamW
from ..penalty import Penalty
from . import refusals
from .callback import Protection
from .curvature import default_likelihood
from .old_data import OldData


def protect(
    trainer: Any,
    old_data: Any = None,
    *,
    budget: float | None = None,
    strength: float | None = None,
    prompts: Iterable[Any] | None = None,
    forward: Forward | None = None,
    likelihood: str | None = None,
    compact: Compact = False,
    hold_statistics: bool = True,
    samples: int | None = None,
    tokens: int = 128,
) -> Penalty:
    """Limits how much a model forgets while `trainer` fine-tunes it.

    Call it once, before `trainer.train()`, and on a resume too. `train()` then estimates which
    weights matter on old data, adds a penalty to each step, and adjusts the penalty's strength to
    the budget. Before each evaluation and checkpoint, and at the end, it enforces the budget, which
    may move the weights. docs/trainer.md has the details.

    Args:
        trainer: A `Trainer`, `Seq2SeqTrainer` or `SFTTrainer`.
        old_data: A data set like `train_dataset`. A causal language model can generate one.
        budget: The most that predictions on old data may change: a KL, in nats for each token or
            sample. It is 0.1 unless a strength is given.
        strength: A fixed strength. With a budget, it is only the strength of the first step.
        prompts: Prompts from which the model generates old data: texts, chats or token ids.
        forward: `(model, batch) -> logits`, as in `lk.ewc`, for a model with unusual outputs.
            It gets each batch on the model's device.
        likelihood: "softmax", "bernoulli" or "gaussian", as in `lk.ewc`. A regression or reward
            model gets "gaussian" by default.
        compact: True or "8bit" stores the penalty and AdamW's state in 16 or 8 bits.
        hold_statistics: Whether BatchNorm keeps the running statistics that it has now.
        samples: How much old data is used. The default is 256 texts, or 1,536 other samples.
        tokens: The most tokens that the model generates in each text.

    Returns:
        The penalty. It is empty until `train()`, unless you `load` an earlier one into it.

    Raises:
        ValueError: If the model needs `old_data`, if the trainer is protected already, or if it
            uses `model_init`, DeepSpeed, FSDP1, or an optimizer that steps in backward hooks.

    Example:
        >>> trainer = Trainer(model, arguments, train_dataset=new_data)  # doctest: +SKIP
        >>> protect(trainer, budget=0.1)  # doctest: +SKIP
        >>> trainer.train()  # doctest: +SKIP
    """
    refusals.check(trainer)
    optimizer = unwrap_optimizer(trainer.optimizer)
    if isinstance(trainer, _ProtectedTrainer) or getattr(optimizer, "penalty", None):
        raise ValueError("this Trainer has a penalty already; a second would count on top of it")
    penalty = Penalty(trainer.model, 1.0 if strength is None else strength, compact=compact)
    if likelihood is None and forward is None:
        likelihood = default_likelihood(unwrap(trainer.model))
    likelihood = declared_likelihood(trainer.model, likelihood)
    data = OldData(trainer, old_data, prompts, forward, likelihood, samples, tokens)
    kl, has_strength = check_budget(budget), strength is not None
    trainer.protection = Protection(trainer, penalty, data, kl, has_strength, hold_statistics)
    trainer.__class__ = _subclass(trainer.__class__)
    trainer.add_callback(trainer.protection)
    return penalty


class _ProtectedTrainer:
    """Comes before a Trainer's class among the bases, for the moments that no callback reaches."""

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        refusals.check(self)
        if unwrap(self.model) is not unwrap(self.protection.penalty.model):
            raise ValueError("trainer.model was replaced after protect; make a new Trainer")
        folder = resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder
        self.protection.before_train(Path(folder) if folder else None)
        return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def create_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Where TrainingArguments gives torch's AdamW, `lk.AdamW` takes over its groups."""
        is_default = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        if is_default and type(self.optimizer) is torch.optim.AdamW and self.lr_scheduler is None:
            groups, defaults = self.optimizer.param_groups, {**self.optimizer.defaults}
            if not any(group["amsgrad"] for group in groups):
                del defaults["decoupled_weight_decay"]
                self.optimizer = AdamW(groups, **defaults, compact=self.protection.penalty.compact)
        return self.optimizer

    def training_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self.protection.count_batch(inputs)
        return super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]

    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.protection.before_evaluation()
        return super().evaluate(*args, **kwargs)  # type: ignore[misc]

    def predict(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.protection.before_evaluation()
        return super().predict(*args, **kwargs)  # type: ignore[misc]

    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.protection.budget and logs.keys() & {"loss", "train_loss"}:
            self.protection.add_to_logs(logs, final="train_loss" in logs)
        super().log(logs, *args, **kwargs)  # type: ignore[misc]

    def save_model(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """The callback `on_save` is too late: by then the checkpoint may have been uploaded, and
        older ones deleted."""
        folder = Path(output_dir or "")
        is_checkpoint = folder.name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if self.protection.budget and is_checkpoint:
            self.protection.save(folder)
        elif self.protection.budget and self.is_in_train and self.args.world_size == 1:
            self.protection.budget.enforce()  # with several ranks, perhaps only one has called
        super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]


@cache
def _subclass(base: type) -> type:
    return type(base.__name__, (_ProtectedTrainer, base), {"__module__": base.__module__})
