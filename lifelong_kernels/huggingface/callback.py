"""The protection of one Trainer: starting or resuming it, stepping its budget, and saving it."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from .._compat.optimizers import unwrap_optimizer
from ..budget import Budget
from ..budget.causes import unprotected_names
from ..budget.digests import digest, find_batches
from ..checkpoint import budget_file
from ..distributed import sharding
from ..distributed.ranks import Ranks
from ..execution import seeded
from ..penalty import Penalty
from . import curvature, pacing
from .old_data import OldData, Recipe

DEFAULT_BUDGET = 0.1
PENALTY_FILE, BUDGET_FILE = "penalty.safetensors", "budget.pt"  # in each checkpoint
_LOG_KEYS = ("protect/kl", "protect/strength", "protect/penalty")


class Protection(TrainerCallback):
    """`trainer.protection`.

    Attributes:
        penalty: The `lk.Penalty` that `protect` returned.
        budget: The `lk.Budget`, or None until `train()`.
    """

    def __init__(
        self,
        trainer: Any,
        penalty: Penalty,
        old_data: OldData,
        kl: float | None,
        has_strength: bool,
        hold_statistics: bool,
    ) -> None:
        self.penalty, self._trainer, self._old_data = penalty, trainer, old_data
        self.budget: Any = None
        self._hold_statistics = hold_statistics
        penalty.ignore_saved_hold()  # or a loaded penalty would bring back older running statistics
        self._overrides_checkpoint = kl is not None or has_strength
        self._kl = kl if self._overrides_checkpoint else DEFAULT_BUDGET
        self._given_strength = self._last_strength = penalty.strength
        self._recipe: Recipe | None = None
        self._step_size = 0  # of the first step, from which the budget's pace is chosen
        self._final_logs: dict[str, float] = {}
        # From `before_train` until a resume has succeeded: the folder, its budget and the batches.
        self._resuming: tuple[Path, dict[str, Any], list[Any]] | None = None

    def before_train(self, folder: Path | None) -> None:
        """Checks the checkpoint to resume from, if any, before Trainer loads its weights."""
        if folder is None:
            if self._resuming:
                raise ValueError(
                    f"the model may have the weights of {str(self._resuming[0])!r}, whose penalty "
                    "did not load; resume from a whole checkpoint, or reload the original model"
                )
            return
        if missing := [
            name for name in (PENALTY_FILE, BUDGET_FILE) if not (folder / name).is_file()
        ]:
            raise ValueError(
                f"the checkpoint {str(folder)!r} has no {missing[0]}, and a penalty that was "
                "anchored at its weights would not protect the original ones. Resume from one "
                "that was saved under protect, or start again from the original model"
            )
        saved = budget_file.read(folder / BUDGET_FILE)
        if not (recipe := saved.get("old_data")):
            batches = saved["reference"]["batches"]
        elif "file" in recipe:
            if not (path := folder.resolve().parent / recipe["file"]).is_file():
                raise ValueError(
                    f"the checkpoint {str(folder)!r} needs the budget's batches; copy {path.name} "
                    f"from its run's output_dir into {str(path.parent)!r}"
                )
            batches = budget_file.read(path)
        elif not (batches := self._rebuild(recipe, saved["reference"]["digests"])):
            argument = "prompts" if "replies" in recipe else "old_data"
            raise ValueError(
                f"the checkpoint {str(folder)!r} was saved with other {argument}, and holds only "
                f"a digest of them; give protect the same {argument}, in the same order, and the "
                "Trainer the same tokenizer and collator"
            )
        self._resuming = folder, saved, batches

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """By now the model is wrapped, and has the checkpoint's weights if there is one."""
        optimizer = unwrap_optimizer(self._trainer.optimizer)
        if getattr(optimizer, "penalty", None) is not self.penalty:
            self.penalty.attach(optimizer, save=False)  # its own file survives save_only_model
        group = dist.group.WORLD if args.world_size > 1 else None
        with seeded(self.penalty.model, args.seed):
            if self._resuming:
                self._resume(*self._resuming, Ranks(self.penalty.model, group))
                self._resuming = None
            elif self.budget is None:
                try:
                    self._start(Ranks(self.penalty.model, group), group)
                except TypeError as error:
                    error.add_note("If the model needs its labels, give protect a forward=")
                    raise
        self.penalty.hold_statistics(self._hold_statistics)
        self.budget.follow_model()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.budget.every is None:
            pacing.set_pace(self.budget, self._step_size)
        self._last_strength = self.penalty.strength
        self.budget.step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Trainer loads the best model after its last log, so the log's record is corrected."""
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self.add_to_logs(self._final_logs, final=True)
            for row in state.log_history[-1:]:
                row.update({key: self._final_logs[key] for key in row.keys() & _LOG_KEYS})

    def count_batch(self, inputs: Any) -> None:
        if self.budget and self.budget.every is None:
            self._step_size += pacing.size_of(inputs)

    def before_evaluation(self) -> None:
        """Enforces the budget. All ranks must call it."""
        if self.budget and self.budget.kl is not None:
            # A schedule-free optimizer puts other weights into the model for an evaluation.
            getattr(self._trainer.optimizer, "eval", lambda: None)()
            try:
                self.budget.enforce()
            except (RuntimeError, ValueError) as error:
                error.add_note("To use the model as it is, set trainer.protection.budget.kl = None")
                raise

    def add_to_logs(self, logs: dict[str, float], final: bool) -> None:
        """Adds our entries to Trainer's log, after enforcing the budget if it is the `final` one.

        All ranks must call it.
        """
        if final:
            self._final_logs = logs  # Trainer returns this dictionary as its metrics
        history = self.budget.history
        kl = self.budget.enforce() if final or not history else history[-1].kl
        values = kl, self._last_strength, self.penalty.value().item()
        logs.update(zip(_LOG_KEYS, values, strict=True))

    def save(self, folder: Path) -> None:
        """Enforces the budget, and writes it and the penalty. All ranks must call it."""
        if self.budget.kl is not None:
            self.budget.enforce()
        writes = self._trainer.args.should_save
        if writes or sharding.fsdp_modules(self.penalty.model):
            folder.mkdir(parents=True, exist_ok=True)
            self.penalty.save(folder / PENALTY_FILE)
        state = self.budget.gathered_state_dict(batches=self._recipe is None, keep=writes)
        if writes:
            budget_file.write(state | {"old_data": self._recipe}, folder / BUDGET_FILE)
            name = (self._recipe or {}).get("file")
            if name and not (path := folder.parent / name).is_file():
                budget_file.write(self._batches(), path)

    def _start(self, ranks: Ranks, group: Any) -> None:
        penalty, is_empty = self.penalty, not self.penalty.terms
        reading: Any = {"forward": self._old_data.forward, "likelihood": self._old_data.likelihood}
        published = Path(getattr(penalty.model, "name_or_path", "") or "/", PENALTY_FILE)
        if is_empty and published.is_file():
            warnings.warn(
                f"the model came with {published}, which is not used. To keep its curvature, load "
                "it into the penalty that protect returns; to keep its anchor too, pass "
                "resume_from_checkpoint",
                stacklevel=1,
            )
        # If the model has left a loaded penalty's anchor, the penalty would undo that training. So
        # the curvature is estimated again, which also moves the anchor.
        moved = is_empty or not penalty.is_at_anchor()
        estimates = any(ranks.gather_numbers(int(moved)))
        if not estimates and (free := unprotected_names(penalty)):
            message = f"the loaded penalty leaves {free[0]!r} unprotected ({len(free)} in all)"
            warnings.warn(message, stacklevel=1)
        held_out, batches = self._old_data.batches(ranks, group, estimates)
        if estimates:
            draws = torch.Generator().manual_seed(self._trainer.args.seed + ranks.rank)
            curvature.consolidate(penalty, batches, generator=draws, group=group, **reading)
        if self._kl is None:
            curvature.add_missing_floors(penalty)
            penalty.strength = self._given_strength
        penalty.hold_statistics(self._hold_statistics)
        self.budget = Budget(penalty, held_out, kl=self._kl, restart=True, **reading)
        self._adopt(self._old_data.recipe(self._batches(), estimates))

    def _resume(
        self, folder: Path, saved: dict[str, Any], batches: list[Any], ranks: Ranks
    ) -> None:
        self.penalty.load(folder / PENALTY_FILE)
        local = batches[ranks.rank :: ranks.size]
        forward, likelihood = self._old_data.forward, self._old_data.likelihood
        budget = Budget(self.penalty, local, kl=None, forward=forward, likelihood=likelihood)
        budget.load_state_dict(saved)
        if self._overrides_checkpoint:
            budget.kl = self._kl
            if self._kl is None:
                curvature.add_missing_floors(self.penalty)
                self.penalty.strength = self._given_strength
                self.penalty.record_budget(None)
        self.budget, self._recipe = budget, saved.get("old_data")
        if "old_data" not in saved:  # an older checkpoint, whose batches may be the user's
            self._adopt(self._old_data.recipe(self._batches(), estimated=True) or {})

    def _batches(self) -> list[Any]:
        return self.budget.reference.state_dict(batches=True)["batches"]

    def _adopt(self, recipe: Recipe | None) -> None:
        """Takes the recipe if it gives the budget's batches. Otherwise a file must keep them."""
        self._recipe, digests = recipe, [*map(digest, self.budget.reference.batches)]
        if recipe is None or (recipe and self._rebuild(recipe, digests)):
            return
        # Trainer uploads no file whose name starts with an underscore.
        name = f"_budget_batches_{digest(digests)[:16]}.pt"
        self._recipe, args = {"file": name}, self._trainer.args
        if args.should_save and args.save_strategy != "no":
            warnings.warn(
                "the budget's batches cannot be made again from old_data or prompts, so they are "
                f"saved in {Path(args.output_dir, name)}, which a resume needs. That file may "
                "hold your data: Trainer does not upload it, and you should not publish it",
                stacklevel=1,
            )

    def _rebuild(self, recipe: Recipe, digests: list[str]) -> list[Any] | None:
        return find_batches(digests, self._old_data.rebuild(recipe))
