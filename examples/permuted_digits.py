"""A network learns five tasks in turn: unprotected, and with EWC, MAS and SCP under one budget.

    python examples/permuted_digits.py

Each task is scikit-learn's digits with the pixels in another order. The program prints the final
accuracies and the time of one optimizer step, and plots how accuracy changes from task to task.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved

TASKS, EPOCHS, BATCH = 5, 25, 32
# The budget and the learning rate were chosen on 200 of the training digits.
BUDGET = 0.2  # the KL that a new task may add on the earlier tasks, in nats for each digit
NESTEROV: dict[str, Any] = {"lr": 0.03, "momentum": 0.9, "nesterov": True}
METHODS: dict[str, Any] = {
    "no protection": None,
    "EWC": partial(lk.ewc, labels="expected"),
    "MAS": lk.mas,
    "SCP": lk.scp,
}
Data = tuple[Tensor, Tensor]


class Task(NamedTuple):
    train: Data
    held_out: Data  # the budget measures the KL on these digits
    test: Data


def permuted_tasks() -> list[Task]:
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    x, y = (pixels.float() - 5) / 6, labels.long()
    splits = torch.randperm(len(y)).tensor_split([1100, 1300])
    orders = [torch.randperm(64) for _ in range(TASKS)]
    return [Task(*((x[rows][:, order], y[rows]) for rows in splits)) for order in orders]


def network() -> nn.Module:
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def learn(tasks: list[Task], estimator: Any) -> Tensor:
    """Trains on each task in turn. Returns test accuracy in percent, as [tasks learned, task]."""
    model = network()
    penalty = lk.Penalty(model, strength=1.0)
    history, budget = [], None
    for count, ((x, y), _, _) in enumerate(tasks, 1):
        optimizer = lk.SGD(model.parameters(), **NESTEROV, penalty=penalty)
        # Gradient noise also raises the KL on earlier tasks, so the learning rate decays to zero.
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS)
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                F.cross_entropy(model(x[chosen]), y[chosen]).backward()  # no penalty in the loss
                optimizer.step()
                if budget:
                    budget.step()  # adjusts the penalty's strength
            schedule.step()
        if budget:
            budget.enforce()  # the KL on the held-out digits is now at most the budget
        if estimator:
            penalty.consolidate(estimator(model, [(x, y)]), online=True, floor=0.05)
            held_out = [task.held_out for task in tasks[:count]]
            budget = lk.Budget(penalty, held_out, kl=BUDGET, every=8)
        history.append([(model(x).argmax(1) == y).float().mean().item() for *_, (x, y) in tasks])
    return 100 * torch.tensor(history)


def show_step_times() -> None:
    """Times one optimizer step during the last task, against the same step in plain PyTorch."""
    model = network()
    params = list(model.parameters())
    penalty = lk.Penalty(model, 1.0)
    penalty.consolidate(1.0)
    # A (parameter, importance, anchor) for each earlier task and each parameter.
    terms = [(p, torch.ones_like(p), p.detach().clone()) for _ in range(TASKS - 1) for p in params]
    torch_sgd = torch.optim.SGD(params, **NESTEROV, fused=True)
    model(torch.zeros(64)).sum().mul(1e-6).backward()

    def penalties_in_loss() -> None:
        torch.stack([(b * (p - anchor) ** 2).sum() for p, b, anchor in terms]).sum().backward()
        torch_sgd.step()

    def merged_by_hand() -> None:
        """All tasks merge into one importance and one anchor, so this costs one task's time."""
        for p, b, anchor in terms[: len(params)]:
            p.grad.addcmul_(b, p.detach() - anchor, value=2)  # type: ignore[union-attr]
        torch_sgd.step()

    steps = {
        "lk.SGD": lk.SGD(params, **NESTEROV, penalty=penalty).step,
        "PyTorch, tasks merged by hand": merged_by_hand,
        "PyTorch, penalties in the loss": penalties_in_loss,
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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--plot", type=Path, default="forgetting.png")
    path = parser.parse_args().plot
    tasks, results = permuted_tasks(), {}
    print(f"Accuracy after {TASKS} tasks:  first task   all tasks")
    for method, estimator in METHODS.items():
        results[method] = learn(tasks, estimator)
        last = results[method][-1]
        print(f"  {method:23}{last[0]:9.1f}% {last.mean():10.1f}%")
    show_step_times()
    plot(results, path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
