"""Learns five permutations of scikit-learn's digits in turn, with and without protection."""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved

TASKS, EPOCHS, BATCH, TRAINING_DIGITS = 5, 25, 32, 1300
NESTEROV: dict[str, Any] = {"lr": 0.05, "momentum": 0.9, "nesterov": True}
# The strengths were chosen on 300 digits held out of the training data.
METHODS = {
    "no protection": (None, 0.0),
    "EWC": (lk.ewc, 1e3),
    "MAS": (lk.mas, 0.01),
    "SCP": (lk.scp, 10.0),
}
Data = tuple[Tensor, Tensor]


def permuted_tasks() -> list[tuple[Data, Data]]:
    """Training and test data for each task."""
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    x, y = (pixels.float() - 5) / 6, labels.long()
    train, test = torch.randperm(len(y)).tensor_split([TRAINING_DIGITS])
    orders = [torch.randperm(64) for _ in range(TASKS)]
    return [((x[train][:, order], y[train]), (x[test][:, order], y[test])) for order in orders]


def network() -> nn.Module:
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def learn(tasks: list[tuple[Data, Data]], method: str) -> Tensor:
    """Test accuracy in percent, as [tasks learned so far, task]."""
    estimate, strength = METHODS[method]
    model = network()
    penalty = lk.Penalty(model, strength)
    optimizer = lk.SGD(model.parameters(), **NESTEROV, penalty=penalty)
    history = []
    for (x, y), _ in tasks:
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                F.cross_entropy(model(x[chosen]), y[chosen]).backward()  # no penalty in the loss
                optimizer.step()
        if estimate:
            penalty.consolidate(estimate(model, [(x, y)]))
        history.append([(model(x).argmax(1) == y).float().mean().item() for _, (x, y) in tasks])
    return 100 * torch.tensor(history)


def show_step_times() -> None:
    """The update alone, in the last task, beside the same in pure PyTorch."""
    model = network()
    params = list(model.parameters())
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    terms = [(p, torch.ones_like(p), p.detach().clone()) for _ in range(TASKS - 1) for p in params]
    stock = torch.optim.SGD(params, **NESTEROV, fused=True)
    model(torch.zeros(64)).sum().mul(1e-6).backward()

    def in_the_loss() -> None:
        torch.stack([(b * (p - anchor) ** 2).sum() for p, b, anchor in terms]).sum().backward()
        stock.step()

    def by_hand() -> None:
        for p, b, anchor in terms[: len(params)]:
            p.grad.addcmul_(b, p.detach() - anchor, value=2)  # type: ignore[union-attr]
        stock.step()

    steps = {
        "lk.SGD": lk.SGD(params, **NESTEROV, penalty=penalty).step,
        "PyTorch, tasks folded by hand": by_hand,
        "PyTorch, penalties in the loss": in_the_loss,
    }
    print(f"\nOne update with {TASKS - 1} earlier tasks:")
    for name, time in interleaved(steps, torch.device("cpu"), rounds=10).items():
        print(f"  {name:31}{time.total * 1e3:6.0f} us")


def plot(results: dict[str, Tensor], path: Path) -> None:
    figure = Figure((8, 3.2), layout="constrained")
    first, average = figure.subplots(1, 2, sharey=True)
    learned = range(1, TASKS + 1)
    for method, history in results.items():
        first.plot(learned, history[:, 0], marker="o", label=method)
        average.plot(learned, [history[n - 1, :n].mean() for n in learned], marker="o")
    first.set(
        title="The first task", xlabel="tasks learned", ylabel="test accuracy (%)", xticks=learned
    )
    average.set(title="All tasks so far", xlabel="tasks learned", xticks=learned)
    first.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default="forgetting.png")
    path = parser.parse_args().plot
    tasks, results = permuted_tasks(), {}
    print(f"Accuracy after {TASKS} tasks:  first task   all tasks")
    for method in METHODS:
        results[method] = learn(tasks, method)
        last = results[method][-1]
        print(f"  {method:23}{last[0]:9.1f}% {last.mean():10.1f}%")
    show_step_times()
    plot(results, path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
