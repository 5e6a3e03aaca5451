"""The search for the factor that brings the KL within the budget, on plain numbers."""

from collections.abc import Callable
from math import inf, sqrt

from .control import TARGET

_ENOUGH = 0.8  # of the budget. A lower KL would give away learning, so the search goes on.
_ATTEMPTS = 12  # one or two usually do; these suffice where the KL is far from quadratic
_MARGIN = 0.2  # a later attempt keeps this share of the bracket from either end, so it narrows


def search(kl_at: Callable[[float], float], kl: float, budget: float) -> tuple[float, float]:
    """Returns a factor for the change of the weights, and the KL that was measured there.

    `kl_at(factor)` scales the change and measures, and `kl` is its result for 1. The last call is
    for the factor that is returned. The KL is over the budget only if it is so at a factor of 0.
    """
    within, over = (0.0, 0.0), (1.0, kl)  # a factor and its KL, on each side of the budget
    for attempt in range(_ATTEMPTS):
        # The KL is about quadratic in the factor, so its root is interpolated. NaN counts as inf.
        low, high = sqrt(within[1]), sqrt(over[1]) if over[1] < inf else inf
        share = (sqrt(TARGET * budget) - low) / (high - low)
        share = min(max(share, _MARGIN), 1 - _MARGIN) if attempt or not share else share
        factor = within[0] + share * (over[0] - within[0])
        if _ENOUGH * budget <= (found := kl_at(factor)) <= budget:
            return factor, found
        within, over = ((factor, found), over) if found <= budget else (within, (factor, found))
    if (found := kl_at(within[0])) <= budget or not within[0]:
        return within[0], found
    return 0.0, kl_at(0.0)  # a device whose results vary has measured that factor otherwise
