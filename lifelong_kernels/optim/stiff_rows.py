"""The implicit step that keeps SGD stable under a low-rank term of any strength.

A row is *stiff* if an explicit step could overshoot its anchor. Such a row takes the penalty's
gradient at its new weights, as a stiff weight does in csrc/rules.h. That is a linear system in the
span of the directions, so the row stays free outside that span. docs/mathematics.md derives it.
"""

from typing import Any

import torch
from torch import Tensor

from .projections import Factors

SOFT = 0.5  # the largest product of stiffness and learning rate that takes an explicit step
_MAX_CONDITION = 1e12  # of a row's system, which float64 can still solve
_SOLVED_AT_ONCE = 1 << 21  # elements of the rows' matrices


def coefficients(
    factors: Factors, gaps: Tensor, moves: Tensor, two_lambda: Any, lr: Tensor, response: Tensor
) -> Tensor:
    """The coefficients of the gradient that each row takes.

    Args:
        gaps: The projections of the weight's change from its anchor.
        moves: The projections of the step that the weight would take without the term.
        response: How far a unit of gradient moves a weight in this step.
    """
    lr, response = lr.where(lr > 0, 1), response.where(response > 0, 1)  # if no rate is known
    stiffness = factors.importance.double() * two_lambda
    total = stiffness.sum(-1, keepdim=True)
    stiffness = stiffness * (_MAX_CONDITION / (total * response)).clamp_(max=1)
    coordinates, parts = factors.coordinates, stiffness.shape[-1]
    pulls = (gaps + moves).double().unflatten(-1, (parts, -1)).mul_(stiffness[..., None])
    solution = pulls.flatten(-2) @ coordinates
    lengths = coordinates.square().sum(1, keepdim=True)  # the columns are orthogonal
    if parts == 1:
        solution /= 1 + response * stiffness * lengths
    else:
        _solve(solution, coordinates, response * stiffness)
    implicit = (solution / lengths.where(lengths > 0, 1)) @ coordinates.mT
    return factors.weighted(gaps, two_lambda).where(total * lr <= SOFT, implicit.to(gaps))


def _solve(pulls: Tensor, coordinates: Tensor, weights: Tensor) -> None:
    """Multiplies each row of `pulls` by the inverse of `I + sum_p weights_p * L_p.T @ L_p`."""
    (count, _, rank), by_part = pulls.shape, coordinates.unflatten(1, (weights.shape[-1], -1))
    grams, height = (by_part.mT @ by_part).flatten(2), max(_SOLVED_AT_ONCE // count // rank**2, 1)
    for rows, row_weights in zip(pulls.split(height, 1), weights.split(height, 1), strict=True):
        systems = (row_weights @ grams).unflatten(-1, (rank, rank))
        systems.diagonal(dim1=-2, dim2=-1).add_(1)
        lower = torch.linalg.cholesky_ex(systems).L  # unlike `cholesky`, it does not wait
        half = torch.linalg.solve_triangular(lower, rows[..., None], upper=False)
        rows.copy_(torch.linalg.solve_triangular(lower.mT, half, upper=True)[..., 0])
