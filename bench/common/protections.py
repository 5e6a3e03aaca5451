"""The ways to limit forgetting that `python -m bench fine_tuning` compares, and one run of each."""

import resource
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import deepcopy
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, OSFConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from torch import Tensor, nn
from transformers import Trainer
from transformers.pytorch_utils import Conv1D

import lifelong_kernels as lk
from lifelong_kernels.distributed.ranks import Ranks
from lifelong_kernels.huggingface import curvature, protect
from lifelong_kernels.huggingface.writing import Text, Writer, collate_texts, length_of

from .german_task import BATCH, LENGTH, SPLITS, GermanTask, as_row, clock, use_fused_adamw

LORA_RANK = 16
TEXTS, HELD_OUT, TEXT_TOKENS = 256, 32, 128  # `protect`'s defaults


class Run(NamedTuple):
    model: str
    mode: str  # "full" or "lora"
    method: str
    rate: float
    setting: float
    seed: int


class Cost(NamedTuple):
    setup_seconds: float  # of the work that does not depend on the new task
    training_seconds: float
    peak_mb: float  # the process's resident memory, or the GPU's


class CacheFilledError(Exception):
    """The run must start again in a new process, as this one's peak memory would mislead."""


class _Runner:
    """Each public method trains with one way of protection, and returns the model and the cost."""

    def __init__(self, task: GermanTask, run: Run) -> None:
        self._task, self._run, self._setup_seconds = task, run, 0.0

    def before(self) -> tuple[Any, Cost]:
        return self._task.load_model(), Cost(0, 0, 0)

    def unprotected(self) -> tuple[Any, Cost]:
        """WiSE-FT: the setting is the share of the change that is kept after training."""
        run = self._run

        def write(path: Path) -> None:
            model, cost = self._train(self._trainer(self._model()))
            torch.save([[p.data for p in model.parameters() if p.requires_grad], [*cost]], path)

        path = self._task.cached(f"unprotected_{run.mode}_{run.rate:g}_{run.seed}.pt", write)
        (weights, cost), model = torch.load(path), self._model()
        named = [(name, p.data) for name, p in model.named_parameters() if p.requires_grad]
        for (name, param), weight in zip(named, weights, strict=True):
            param.lerp_(weight, 1 if "lora_A" in name else run.setting)  # B starts at zero
        return model, Cost(*cost)

    def protect(self) -> tuple[Any, Cost]:
        """The setting is the budget. Texts and curvature are `protect`'s, but made only once."""
        texts = self._own_texts()

        def write(path: Path) -> None:
            penalty, rest = lk.Penalty(self._model(), 1.0), sorted(texts[HELD_OUT:], key=length_of)
            batches = [collate_texts(rest[at : at + BATCH]) for at in range(0, len(rest), BATCH)]
            with _autocast(penalty.model):
                curvature.consolidate(penalty, batches, forward=lk.causal_lm)
            penalty.save(path)

        path = self._setup(f"penalty_{self._run.mode}.safetensors", write)
        trainer = self._task.trainer(self._model(), self._run.rate, self._run.seed)
        protect(trainer, [*map(as_row, texts[:HELD_OUT])], budget=self._run.setting).load(path)
        return self._train(trainer)

    def kl(self) -> tuple[Any, Cost]:
        """The setting weighs the KL to the base model on its own texts, against the task's loss."""
        model = self._model()
        base = None if self._run.mode == "lora" else deepcopy(model)

        def token_losses(model: Any, batch: dict[str, Tensor], labels: Tensor) -> Tensor:
            as_base = nullcontext() if base else model.disable_adapter()
            with torch.no_grad(), _autocast(model), as_base:
                reference = (base or model)(**batch).logits[:, :-1][labels >= 0].float()
            logits = model(**batch).logits[:, :-1][labels >= 0]
            log_probs = logits.log_softmax(-1), reference.log_softmax(-1)
            return nn.functional.kl_div(*log_probs, reduction="none", log_target=True).sum(-1)

        return self._train_with_old_texts(model, token_losses)

    def replay(self) -> tuple[Any, Cost]:
        """The setting weighs the loss on the base model's own texts, against the task's loss."""

        def token_losses(model: Any, batch: dict[str, Tensor], labels: Tensor) -> Tensor:
            logits = model(**batch).logits[:, :-1][labels >= 0]
            return nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="none")

        return self._train_with_old_texts(self._model(), token_losses)

    def osf(self) -> tuple[Any, Cost]:
        """The setting is the share of each weight's singular directions that is frozen."""
        start, model = clock(), _with_linear_layers(self._task.load_model())
        config = OSFConfig(effective_rank=self._run.setting, target_modules="all-linear")
        model = get_peft_model(model, config)
        self._setup_seconds += clock() - start
        return self._train(self._trainer(model))

    def corda(self) -> tuple[Any, Cost]:
        """The setting is the adapter's rank."""
        rank, texts, model = int(self._run.setting), self._own_texts(), self._task.load_model()
        model = _with_linear_layers(model)
        layers = [
            n for n, m in model.named_modules() if isinstance(m, nn.Linear) and n != "lm_head"
        ]

        def prepare(path: Path) -> LoraConfig:
            def run_model() -> None:
                for prompt, reply in texts:
                    model(torch.tensor([prompt + reply], device=model.device), logits_to_keep=1)

            options = CordaConfig(corda_method="kpm", cache_file=str(path))
            config = _lora_config(rank, layers, init_lora_weights="corda", corda_config=options)
            preprocess_corda(model, config, run_model)
            return config

        config = prepare(self._setup(f"corda_{rank}.pt", prepare))
        return self._train(self._trainer(get_peft_model(model, config)))

    def _model(self) -> Any:
        model = self._task.load_model()
        torch.manual_seed(self._run.seed)
        if self._run.mode == "full":
            return model
        return get_peft_model(model, _lora_config(LORA_RANK, "all-linear"))

    def _trainer(self, model: Any, kind: type[Trainer] = Trainer) -> Any:
        trainer = self._task.trainer(model, self._run.rate, self._run.seed, kind)
        use_fused_adamw(trainer)
        return trainer

    def _setup(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self._task.cached(name, write)
        if self._task.has_written:
            raise CacheFilledError
        self._setup_seconds += self._task.seconds_for(path)
        return path

    def _own_texts(self) -> list[Text]:
        """Every method that needs old data gets the texts that `protect` has the model write."""

        def write(path: Path) -> None:
            trainer = self._task.trainer(self._task.load_model().bfloat16(), 0.0, seed=0)
            writer = Writer(trainer, None, TEXT_TOKENS)
            torch.save(writer.write(TEXTS, Ranks(trainer.model), None), path)

        return torch.load(self._setup("own_texts.pt", write))

    def _train_with_old_texts(self, model: Any, token_losses: Any) -> tuple[Any, Cost]:
        batches, weight = _a_quarter_more(self._own_texts(), self._run.seed), self._run.setting

        class WithOldTexts(Trainer):
            def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
                loss = super().training_step(model, *args, **kwargs)
                if texts := next(batches):
                    batch: Any = self._prepare_inputs(collate_texts(texts))
                    losses = token_losses(model, batch, batch.pop("labels")[:, 1:])
                    (losses.sum() * weight / (BATCH * LENGTH / 4)).backward()
                return loss

        return self._train(self._trainer(model, WithOldTexts))

    def _train(self, trainer: Any) -> tuple[Any, Cost]:
        start = clock()
        trainer.train()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
        return trainer.model, Cost(self._setup_seconds, clock() - start, peak / 1e6)


def _autocast(model: Any) -> Any:
    """What Trainer does to the model that it trains."""
    return torch.autocast(model.device.type, torch.bfloat16)


def _lora_config(rank: int, layers: Any, **options: Any) -> LoraConfig:
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers, **options)


def _a_quarter_more(texts: list[Text], seed: int) -> Iterator[list[Text]]:
    """For each step, whole texts that add a quarter to the tokens so far, or just over that."""
    order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(seed))
    remaining, owed = cycle(texts[index] for index in order), 0
    while True:
        chosen, owed = [], owed + BATCH * LENGTH // 4
        while owed > 0:
            chosen.append(text := next(remaining))
            owed -= length_of(text)
        yield chosen


def _with_linear_layers(model: Any) -> Any:
    """Replaces GPT-2's Conv1D layers by equal linear ones, as OSF takes only those."""
    for name, layer in [*model.named_modules()]:
        if isinstance(layer, Conv1D):
            model.set_submodule(name, linear := nn.Linear(layer.nx, layer.nf))
            linear.weight.data, linear.bias = layer.weight.data.T.contiguous(), layer.bias
    return model


def train_and_score(run: Run, fortunes: Path, cache: Path) -> dict[str, float | None]:
    """The run's scores and cost. It needs a process of its own."""
    task = GermanTask(run.model, fortunes, cache)
    model, cost = getattr(_Runner(task, run), run.method)()
    row: dict[str, float | None] = {}
    for split in SPLITS:  # only the first seed is searched on
        score = task.score(model, split) if split == "test" or not run.seed else (None, None)
        row[f"{split}_loss"], row[f"{split}_kl"] = score
    return row | cost._asdict()
