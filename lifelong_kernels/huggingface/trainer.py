"""`protect`, and what it adds to a Trainer's run."""

import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from .._native import quantization
from ..budget import Budget, causes
from ..budget.core import check_budget
from ..budget.digests import find_batches
from ..distributed import sharding
from ..distributed.ranks import Ranks
from ..execution import Forward, seeded
from ..optim import AdamW, Penalty
from ..optim.penalized import innermost
from . import curvature, refusals
from .old_data import Recipe, Source

DEFAULT_BUDGET = 0.1
PENALTY_FILE, BUDGET_FILE = "penalty.safetensors", "budget.pt"  # in each checkpoint


def protect(
    trainer: Any,
    old_data: Any = None,
    *,
    budget: float | None = None,
    strength: float | None = None,
    prompts: Iterable[Any] | None = None,
    forward: Forward | None = None,
    compact: quantization.Compact = False,
    hold_statistics: bool = True,
    samples: int | None = None,
    tokens: int = 128,
) -> Penalty:
    """Keeps what the model knows while `trainer` trains it. docs/trainer.md has the details.

    Args:
        old_data: A data set like `train_dataset`. A causal language model can write its own.
        budget: The KL by which predictions on old data may change, in nats for each token or
            sample. It is 0.1 unless a strength is given.
        strength: Alone, it is fixed. With a budget, it is that of the first step.
        prompts: What the model writes its old data after: texts, lists of messages or token ids.
        forward: As in `lk.ewc`, for a model whose output it cannot read.
        compact: The storage of the penalty, and of AdamW's state.
        hold_statistics: Whether BatchNorm keeps the statistics that it has now.
        samples: How much old data is used: 256 texts, or 1,536 other samples.
        tokens: The most that the model writes in each text.

    Returns the penalty. Unless you load one into it, it is empty until `train()`.
    """
    refusals.check(trainer)
    if isinstance(trainer, _Protected) or getattr(innermost(trainer.optimizer), "penalty", None):
        raise ValueError("this Trainer has a penalty already; a second would count on top of it")
    penalty = Penalty(trainer.model, 1.0 if strength is None else strength, compact=compact)
    source = Source(trainer, old_data, prompts, forward, samples, tokens)
    run = _Run(
        trainer, penalty, source, check_budget(budget), strength is not None, hold_statistics
    )
    trainer.__class__, trainer.protection = _protected(trainer.__class__), run
    trainer.add_callback(run)
    return penalty


class _Run(TrainerCallback):
    """`trainer.protection`. It has the `penalty`, and from `train()` on the `budget`."""

    def __init__(
        self,
        trainer: Any,
        penalty: Penalty,
        source: Source,
        kl: float | None,
        has_strength: bool,
        hold: bool,
    ) -> None:
        self.penalty, self._trainer, self._source, self._hold = penalty, trainer, source, hold
        self.budget: Any = None
        self.checkpoint: Path | None = None  # whose weights the model has, until its penalty is in
        self._saved: Any = None  # that checkpoint's budget, and the batches that it measures
        self._recipe: Recipe | None = None
        self._chosen = kl is not None or has_strength  # which then overrides a checkpoint's
        self._kl = kl if self._chosen else DEFAULT_BUDGET
        self._applied = self._strength = penalty.strength  # in the last step; as it was given

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """By now the model is wrapped, and holds a checkpoint's weights if there is one."""
        optimizer: Any = innermost(self._trainer.optimizer)
        if getattr(optimizer, "penalty", None) is not self.penalty:
            self.penalty.attach(optimizer)
            optimizer.saves_penalty = False  # it has a file of its own, even under save_only_model
        with seeded(self.penalty.model, args.seed):
            if self.checkpoint:
                self._resume(self.checkpoint)
            elif self.budget is None:
                try:
                    self._begin(dist.group.WORLD if args.world_size > 1 else None)
                except TypeError as error:
                    error.add_note("If the model needs its labels, give protect a forward=")
                    raise
        self.penalty.hold_statistics(self._hold)

    def _begin(self, group: Any) -> None:
        penalty, forward = self.penalty, self._source.forward
        ranks, loaded = Ranks(penalty.model, group), bool(penalty.terms)
        beside = Path(getattr(penalty.model, "name_or_path", "") or "/", PENALTY_FILE)
        if not loaded and beside.is_file():
            warnings.warn(
                f"the model came with {beside}, which is not used. To keep its curvature, load "
                "it into the penalty that protect returns; to keep its anchor too, pass "
                "resume_from_checkpoint",
                stacklevel=1,
            )
        # A loaded penalty must not pull the weights back to before what they have learnt since.
        estimates = not loaded or any(ranks.each(int(penalty.distance() > 0)))
        if not estimates and (free := causes.unprotected(penalty)):
            warnings.warn(
                f"the loaded penalty leaves {free[0]!r} unprotected ({len(free)} in all)",
                stacklevel=1,
            )
        data = self._source.batches(ranks, group, estimates)
        if estimates:
            draws = torch.Generator().manual_seed(self._trainer.args.seed + ranks.rank)
            curvature.consolidate(
                penalty, data.estimated, forward=forward, generator=draws, group=group
            )
        if self._kl is None:
            penalty.strength = self._strength
        penalty.hold_statistics(self._hold)
        self.budget = Budget(penalty, data.held_out, kl=self._kl, forward=forward, restart=True)
        self._find_recipe(estimates)

    def _find_recipe(self, estimated: bool) -> None:
        batches = self.budget.state_dict()["reference"]["batches"]
        self._recipe = self._source.recipe(batches, estimated)
        if self._recipe and not self._rebuilt(self._recipe, self.budget.state_dict(batches=False)):
            warnings.warn(
                "the budget's batches cannot be made again from old_data or prompts, and no "
                "checkpoint holds your data, so this run's checkpoints cannot be resumed. Pass "
                "old_data that gives the same samples each time it is read",
                stacklevel=1,
            )

    def _rebuilt(self, recipe: Recipe, budget: dict[str, Any]) -> list[Any] | None:
        return find_batches(budget["reference"]["digests"], self._source.rebuild(recipe))

    def open_checkpoint(self, folder: Path) -> None:
        """Before Trainer loads the weights, so that a refusal leaves the model as it is."""
        saved = torch.load(folder / BUDGET_FILE, map_location="cpu", weights_only=True)
        if not (recipe := saved.get("old_data")):
            batches = saved["reference"]["batches"]
        elif not (batches := self._rebuilt(recipe, saved)):
            argument = "prompts" if "replies" in recipe else "old_data"
            raise ValueError(
                f"the checkpoint {str(folder)!r} was saved with other {argument}, and holds only "
                f"a digest of them; give protect the same {argument}, in the same order, and the "
                "Trainer the same tokenizer and collator"
            )
        self.checkpoint, self._saved = folder, (saved, batches)

    def _resume(self, folder: Path) -> None:
        saved, batches = self._saved
        self.penalty.load(folder / PENALTY_FILE)
        ranks = Ranks(self.penalty.model, dist.group.WORLD if dist.is_initialized() else None)
        mine = batches[ranks.rank :: ranks.size]
        budget = Budget(self.penalty, mine, kl=None, forward=self._source.forward)
        budget.load_state_dict(saved)
        if self._chosen:
            budget.kl = self._kl
        if self._chosen and self._kl is None:
            self.penalty.strength, self.penalty.budget_steps = self._strength, None
        self.budget, self.checkpoint, self._saved = budget, None, None
        self._recipe = saved.get("old_data")
        if "old_data" not in saved:  # format 3 holds the batches, whoever they came from
            self._find_recipe(estimated=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._applied = self.penalty.strength
        self.budget.step()

    def figures(self, final: bool) -> dict[str, float]:
        """All ranks must call it."""
        history = self.budget.history
        return {
            "protect/kl": self.budget.measure() if final or not history else history[-1].kl,
            "protect/strength": self._applied,
            "protect/penalty": self.penalty.value().item(),
        }

    def save(self, folder: Path) -> None:
        writes = self._trainer.args.should_save
        if writes or sharding.fsdp_modules(self.penalty.model):
            folder.mkdir(parents=True, exist_ok=True)
            self.penalty.save(folder / PENALTY_FILE)
        if writes:
            state = self.budget.state_dict(batches=self._recipe is None)
            torch.save(state | {"old_data": self._recipe}, folder / BUDGET_FILE)


class _Protected:
    """Mixed in before a Trainer's own class, for what no callback is shown in time."""

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        refusals.check(self)
        run, folder = self.protection, resume_from_checkpoint
        if sharding.unwrap(self.model) is not sharding.unwrap(run.penalty.model):
            raise ValueError("trainer.model was replaced after protect; make a new Trainer")
        if folder := get_last_checkpoint(self.args.output_dir) if folder is True else folder:
            if missing := [n for n in (PENALTY_FILE, BUDGET_FILE) if not Path(folder, n).is_file()]:
                raise ValueError(
                    f"the checkpoint {str(folder)!r} has no {missing[0]}, and a penalty that was "
                    "anchored at its weights would not protect the original ones. Resume from one "
                    "that was saved under protect, or start again from the original model"
                )
            run.open_checkpoint(Path(folder))
        elif run.checkpoint:
            raise ValueError(
                f"the model may have the weights of {str(run.checkpoint)!r}, whose penalty did not "
                "load; resume from a whole checkpoint, or start again from the original model"
            )
        return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]

    def create_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Where Trainer's arguments give torch's AdamW, ours takes over its groups."""
        default = self.optimizer is None and self.optimizer_cls_and_kwargs is None
        super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        if default and type(self.optimizer) is torch.optim.AdamW and self.lr_scheduler is None:
            groups, defaults = self.optimizer.param_groups, {**self.optimizer.defaults}
            if not any(group["amsgrad"] for group in groups):
                del defaults["decoupled_weight_decay"]
                self.optimizer = AdamW(groups, **defaults, compact=self.protection.penalty.compact)
        return self.optimizer

    def log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.protection.budget and logs.keys() & {"loss", "train_loss"}:
            logs.update(self.protection.figures(final="train_loss" in logs))
        super().log(logs, *args, **kwargs)  # type: ignore[misc]

    def save_model(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """`on_save` would come after older checkpoints are deleted, and this one is pushed."""
        folder = Path(output_dir or "")
        if (
            self.protection.budget
            and folder.name == f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        ):
            self.protection.save(folder)
        super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]


@cache
def _protected(kind: type) -> type:
    return type(kind.__name__, (_Protected, kind), {"__module__": kind.__module__})
