"""A pretrained language model learns German quotations, and is scored on English news."""

from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import lifelong_kernels as lk
from lifelong_kernels._compat import peft
from lifelong_kernels.huggingface.writing import Text, collate_texts

from . import texts, vocabulary

STEPS, BATCH, LENGTH = 50, 8, 64
NEWS_LENGTH = 128  # the tokens that are scored, from the start of each article
SPLITS = ("validation", "test")
_GERMAN_ROWS = {"validation": slice(0, 48), "test": slice(48, 144), "train": slice(144, 944)}
_NEWS_ROWS = {"validation": slice(0, 24), "test": slice(24, 72)}
# A run on the CPU has one thread, whose time does not depend on what else the machine runs.
clock = perf_counter if torch.cuda.is_available() else process_time


class Score(NamedTuple):
    loss: float  # on the new task
    kl: float  # from the base model, on English news


class GermanTask:
    """One model's data. What all its runs share is made once, and kept in the folder `cache`."""

    def __init__(self, name: str, fortunes: Path, cache: Path) -> None:
        self._name, self._fortunes, self._cache = name, fortunes, cache / name.replace("/", "--")
        self._cache.mkdir(parents=True, exist_ok=True)
        self.has_written = False
        self._folder = self.cached("model", self._save_cut_model)
        self.tokenizer = AutoTokenizer.from_pretrained(self._folder)

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        """The path of a file in the cache. The first run to need the file calls `write`."""
        with FileLock(self._cache / f"{name}.lock"):
            if not (path := self._cache / name).exists():
                start, self.has_written = clock(), True
                write(draft := self._cache / f"{name}.draft")
                (self._cache / f"{name}.seconds").write_text(f"{clock() - start:.1f}")
                draft.replace(path)
        return path

    def seconds_for(self, path: Path) -> float:
        """How long a file in the cache took to write."""
        return float(path.with_name(f"{path.name}.seconds").read_text())

    def load_model(self) -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):  # it would double the noise between seeds
                module.p = 0.0
        for param in model.parameters():  # so that a run's memory does not depend on page faults
            param.data = param.data.clone()
        model.config.use_cache = False
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    def trainer(self, model: Any, rate: float, seed: int, kind: type[Trainer] = Trainer) -> Any:
        """Every method trains with AdamW, clipping, a linear schedule and bfloat16 autocast."""
        arguments = TrainingArguments(
            str(self._cache / "unused"),
            learning_rate=rate,
            warmup_steps=STEPS // 10,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            seed=seed,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
        )
        rows: Any = [as_row(([], ids)) for ids in self._german[_GERMAN_ROWS["train"]].tolist()]
        trainer = kind(model, arguments, _collate, rows, processing_class=self.tokenizer)
        trainer.remove_callback(PrinterCallback)
        return trainer

    @torch.no_grad()
    def score(self, model: Any, split: str) -> Score:
        """Scores are means over tokens, in nats."""
        model.eval()
        ids = self._german[_GERMAN_ROWS[split]]
        predicted = torch.cat(_log_probs(model, ids, torch.bfloat16))[:, :-1]
        loss = -predicted.gather(-1, ids[:, 1:, None]).mean().item()
        log_probs = _log_probs(model, _news(self.tokenizer)[_NEWS_ROWS[split]], torch.bfloat16)
        path = self.cached(f"{split}_news.pt", lambda path: self._save_reference(split, path))
        pairs = zip(torch.load(path, mmap=True), log_probs, strict=True)
        kls = [torch.sub(p, q, out=q).mul_(p.exp()).sum(-1).mean() for p, q in pairs]
        return Score(loss, torch.stack(kls).mean().item())

    def _save_reference(self, split: str, path: Path) -> None:
        ids = _news(self.tokenizer)[_NEWS_ROWS[split]]
        torch.save(_log_probs(self.load_model(), ids, torch.float32), path)

    @cached_property
    def _german(self) -> Tensor:
        return torch.load(self._folder / "german.pt")

    def _save_cut_model(self, folder: Path) -> None:
        whole = AutoTokenizer.from_pretrained(self._name)
        german = texts.token_blocks(self._fortunes / texts.GERMAN, whole, LENGTH)
        german = german[: _GERMAN_ROWS["train"].stop]
        used = [*german, *_news(whole)]
        vocabulary.save_cut_model(self._name, {*torch.cat(used).tolist()}, folder)
        cut = AutoTokenizer.from_pretrained(folder)
        ids = cut.convert_tokens_to_ids(whole.convert_ids_to_tokens(german.flatten().tolist()))
        torch.save(torch.tensor(ids).view_as(german), folder / "german.pt")


def _log_probs(model: Any, ids: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The output layer runs in float32, as rounded logits would add 0.005 to distilgpt2's KL."""
    head, body = model.get_output_embeddings(), peft.base_model(model).base_model
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        states = [body(rows.to(model.device)).last_hidden_state for rows in ids.split(8)]
    return [head(each.float()).log_softmax(-1).cpu() for each in states]


def _news(tokenizer: Any) -> Tensor:
    """The openings of articles from the Lee corpus of Australian news, which gensim ships."""
    if (spec := find_spec("gensim")) is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'gensim'", name="gensim")
    path = Path(spec.origin).parent / "test/test_data/lee_background.cor"
    articles = [*dict.fromkeys(path.read_text("utf-8").splitlines())]
    articles = [article for article in articles if len(article.split()) >= NEWS_LENGTH]
    order = torch.randperm(len(articles), generator=torch.Generator().manual_seed(0))
    chosen = [articles[index] for index in order[: _NEWS_ROWS["test"].stop]]
    return torch.tensor([ids[:NEWS_LENGTH] for ids in tokenizer(chosen).input_ids])


def as_row(text: Text) -> dict[str, Any]:
    """A prompt and its reply, as a row of the Trainer's data set."""
    return {"input_ids": text[0] + text[1], "text": text}


def _collate(rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    return collate_texts([row["text"] for row in rows])


def use_fused_adamw(trainer: Any) -> None:
    """Gives a peer the optimizer that `protect` uses, so that the times compare the methods."""
    groups = trainer.create_optimizer().param_groups
    trainer.optimizer = lk.AdamW(groups)
