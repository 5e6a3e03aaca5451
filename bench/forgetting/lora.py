"""Forgetting under LoRA with lk.kronecker, against replay, L2 and other peers.

    python -m bench lora --models distilbert/distilgpt2

The methods are compared by their KL from the base model on English, at equal loss on a new
language. Each method has one setting, and a larger setting protects more.

1. The target loss keeps 90% of the improvement of an unprotected run, on validation data.
2. Each method's setting is swept until the losses of two neighbouring settings bracket the target.
3. For each method's best variant, those two settings are repeated with more seeds.
4. The KL on test data is interpolated at a test loss that lies within every method's bracket.

The plot is saved beside the CSV file. The texts are from Debian's packages fortunes, fortunes-de
and fortunes-es, and the models are downloaded.
"""

from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

import lifelong_kernels as lk

from ..common import lora_training, options, texts
from ..common.lora_training import AddGradient, LoraModel, add_dense_gradient, lora_factors
from ..common.report import CsvWriter, mean_and_error, read_rows

NEW_LANGUAGE = {
    "distilbert/distilgpt2": texts.GERMAN,
    "HuggingFaceTB/SmolLM2-135M-Instruct": texts.SPANISH,
}
KEPT_IMPROVEMENT = 0.9


class Method(NamedTuple):
    label: str
    first_setting: float
    factor: float  # between neighbouring settings of the sweep


METHODS = {
    "kronecker": Method("lk.kronecker", 1, 3),
    "slower": Method("a lower learning rate", 2, 2),
    "l2": Method("L2 on both factors", 3e-3, 3),
    "dense": Method("dense diagonal Fisher on BA", 1, 3),
    "replay": Method("replay, a quarter more tokens", 0.5, 2),
}
# A variant is a method's name, followed by any keyword arguments.
VARIANTS = [*METHODS, "kronecker damping=0.3", "dense damping=0.3"]


class Run(NamedTuple):
    model: str
    method: str  # a variant, or "before" for the untrained adapter
    setting: float
    seed: int


class Score(NamedTuple):
    validation_kl: float
    validation_loss: float
    test_kl: float
    test_loss: float


Bracket = list[list[Score]]  # for each of two neighbouring settings, each seed's score


def dense_fisher(lora: LoraModel, strength: float, damping: float = 0) -> AddGradient:
    """A diagonal Fisher penalty on each layer's whole change of weight, B @ A."""
    fishers = {name: fisher + damping * fisher.mean() for name, fisher in lora.fisher.items()}

    def add_gradient(step: int) -> None:
        for name, layer in lora.layers.items():
            add_dense_gradient(*lora_factors(layer), fishers[name], strength)

    return add_gradient


def replay(lora: LoraModel, weight: float, seed: int) -> AddGradient:
    """Each step also trains on one text that the base model generated: a quarter more tokens."""
    batches = lora.old_batches
    old = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    order = torch.randperm(len(old["labels"]), generator=torch.Generator().manual_seed(seed))

    def add_gradient(step: int) -> None:
        index = order[step % len(order)]
        batch = {key: rows[index, None].to(lora.model.device) for key, rows in old.items()}
        # The loss is a mean over tokens. Scaling by the length gives every token the same weight.
        length_share = (batch["labels"] >= 0).sum() / (lora_training.LENGTH - 1)
        (lora.model(**batch, use_cache=False).loss * weight * length_share).backward()

    return add_gradient


def train(lora: LoraModel, run: Run) -> None:
    """Trains a new adapter on the model's new language, protected by the run's method."""
    method, *assignments = run.method.split()
    keywords = {key: float(value) for key, value in (pair.split("=") for pair in assignments)}
    lr = lora_training.LR
    add_gradient: AddGradient | None = None
    importance: Any = None
    if method == "kronecker":
        importance = lora.curvature(**keywords)
    elif method == "slower":
        lr /= run.setting
    elif method == "l2":
        importance = 1.0
    elif method == "dense":
        add_gradient = dense_fisher(lora, run.setting, **keywords)
    elif method == "replay":
        add_gradient = replay(lora, run.setting, run.seed)
    lora.reset(run.seed)
    penalty = lk.Penalty(lora.model, run.setting)
    if importance is not None:
        penalty.consolidate(importance)
    optimizer = lk.AdamW(lora.params, lr, weight_decay=0, penalty=penalty)
    lora.train(NEW_LANGUAGE[run.model], optimizer, run.seed, add_gradient)


def read_scores(path: Path) -> dict[Run, Score]:
    scores = {}
    for row in read_rows(path):
        run = Run(row["model"], row["method"], float(row["setting"]), int(row["seed"]))
        scores[run] = Score(*(float(row[column]) for column in Score._fields))
    return scores


class Experiment:
    """The runs of one model. A run that is already in the CSV file is not repeated."""

    def __init__(self, model: str, path: Path, fortunes: Path) -> None:
        self._model, self._fortunes = model, fortunes
        self._csv = CsvWriter(path, resume=True)
        self._lora: LoraModel | None = None  # loaded when the first run is missing

    def score(self, variant: str, setting: float, seed: int) -> Score:
        run = Run(self._model, variant, float(f"{setting:.4g}"), seed)
        if run not in read_scores(self._csv.path):
            self._lora = lora = self._lora or LoraModel(self._model, self._fortunes)
            lora.reset(seed)
            if variant != "before":
                train(lora, run)
            row = run._asdict()
            for split in ("validation", "test"):
                row[f"{split}_kl"] = f"{lora.kl(split):.4f}"
                row[f"{split}_loss"] = f"{lora.loss(NEW_LANGUAGE[self._model], split):.4f}"
            self._csv.write(row)
        return read_scores(self._csv.path)[run]

    def target_loss(self) -> float:
        before = self.score("before", 0, 0).validation_loss
        unprotected = self.score("slower", 1, 0).validation_loss
        return before + KEPT_IMPROVEMENT * (unprotected - before)

    def bracket(self, variant: str, seeds: int) -> Bracket:
        """Returns the scores at two neighbouring settings whose losses enclose the target loss."""
        method, target = METHODS[variant.split()[0]], self.target_loss()

        def setting(exponent: int) -> float:
            return method.first_setting * method.factor**exponent

        def learns_too_little(exponent: int) -> bool:
            return self.score(variant, setting(exponent), 0).validation_loss > target

        exponent, direction = 0, -1 if learns_too_little(0) else 1
        while learns_too_little(exponent + direction) == (direction < 0):
            exponent += direction
        settings = setting(exponent), setting(exponent + direction)
        return [[self.score(variant, value, seed) for seed in range(seeds)] for value in settings]


def mean_losses(bracket: Bracket, split: str) -> list[float]:
    return [mean(getattr(score, f"{split}_loss") for score in scores) for scores in bracket]


def kls_at(loss: float, bracket: Bracket, split: str) -> list[float]:
    """Returns each seed's KL, interpolated geometrically to where the mean loss equals `loss`."""
    first_loss, second_loss = mean_losses(bracket, split)
    fraction, column = (loss - first_loss) / (second_loss - first_loss), f"{split}_kl"
    return [
        getattr(first, column) ** (1 - fraction) * getattr(second, column) ** fraction
        for first, second in zip(*bracket, strict=True)
    ]


class Outcome(NamedTuple):
    best_variants: list[str]  # one for each of METHODS
    test_loss: float  # at which the variants are compared


def compare(model: str, experiment: Experiment, variants: list[str], seeds: int) -> Outcome:
    """Chooses each method's best variant on validation data, and prints its KL on test data."""
    validation_kl = {}
    for variant in variants:
        target, bracket = experiment.target_loss(), experiment.bracket(variant, seeds=1)
        (validation_kl[variant],) = kls_at(target, bracket, "validation")
        print(f"{model}, {variant}: validation KL {validation_kl[variant]:.3f}", flush=True)
    best_variants = [
        min((v for v in variants if v.split()[0] == method), key=validation_kl.__getitem__)
        for method in METHODS
    ]
    brackets = {variant: experiment.bracket(variant, seeds) for variant in best_variants}
    losses = [mean_losses(bracket, "test") for bracket in brackets.values()]
    low, high = max(map(min, losses)), min(map(max, losses))
    test_loss = (low + high) / 2
    note = "" if low <= high else ", to which some are extrapolated"
    print(f"{model}: at a test loss of {test_loss:.3f}{note}")
    for variant, bracket in brackets.items():
        kl, error = mean_and_error(kls_at(test_loss, bracket, "test"))
        print(f"{model}, {variant}: test KL {kl:.3f} ± {error:.3f}", flush=True)
    return Outcome(best_variants, test_loss)


def plot(scores: dict[Run, Score], outcomes: dict[str, Outcome], path: Path) -> None:
    """Draws KL against loss: a line for each method's first seed, and dots for the other seeds."""
    from matplotlib.figure import Figure

    figure = Figure((5.2 * len(outcomes), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(outcomes), squeeze=False)
    for axes, (model, outcome) in zip(panels, outcomes.items(), strict=True):
        for variant, method in zip(outcome.best_variants, METHODS.values(), strict=True):
            runs = sorted(run for run in scores if (run.model, run.method) == (model, variant))
            points = {run: (scores[run].test_loss, scores[run].test_kl) for run in runs}
            first_seed = [point for run, point in points.items() if run.seed == 0]
            other_seeds = [point for run, point in points.items() if run.seed != 0]
            (line,) = axes.plot(*zip(*first_seed, strict=True), marker="o", label=method.label)
            if other_seeds:
                axes.plot(*zip(*other_seeds, strict=True), ".", color=line.get_color(), alpha=0.5)
        axes.axvline(outcome.test_loss, color="gray", linestyle="--")
        axes.set(
            yscale="log",
            xlabel="loss on the new task",
            ylabel="KL from the base model on English",
            title=model,
        )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8
    )
    figure.savefig(path, dpi=110)


def main(argv: list[str]) -> None:
    parser = options.Parser(__name__, __doc__)
    parser.add_csv(resumes=True)
    parser.add_fortunes()
    parser.add_subset("--models", list(NEW_LANGUAGE))
    parser.add_argument(
        "--variants", nargs="*", default=[], help="more variants, such as 'kronecker rank=128'"
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")
    args = parser.parse_args(argv)
    outcomes = {}
    for model in args.models:
        experiment = Experiment(model, args.csv, args.fortunes)
        outcomes[model] = compare(model, experiment, VARIANTS + args.variants, args.seeds)
    plot(read_scores(args.csv), outcomes, args.csv.with_suffix(".png"))
