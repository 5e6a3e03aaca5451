"""The controller and the search for a shrinking factor, alone, against simulated plants."""

import random
from math import exp, inf, nan, sqrt

import pytest

from lifelong_kernels.budget.control import Control
from lifelong_kernels.budget.probes import Probes
from lifelong_kernels.budget.shrinking import search


def simulate(steps, pull=lambda step: 1.0, importance=1.0, rate=0.02, noise=0.1, every=1, obeys=1):
    """One weight `x` under Adam, with a budget of 1 for the KL `x**2`. The loss is `-pull * x`.

    Returns the controller, and each measurement's step, KL and whether it shrank.
    """
    control, draws, rows = Control(), random.Random(0), []
    x = mean = square = strength = 0.0
    for step in range(1, steps + 1):
        grad = 2 * obeys * strength * importance * x - pull(step) * draws.gauss(1, noise)
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        x -= rate * mean / (1 - 0.9**step) / (sqrt(square / (1 - 0.999**step)) + 1e-12)
        if step % every == 0:
            if (before := x**2) > 1:
                x *= search(lambda factor, x=x: (factor * x) ** 2, before, 1.0)[0]
            strength = control.update(step, every, before, x**2, importance * x**2, capped=False)
            rows.append((step, x**2, before > 1))
    return control, rows


def band(rows, after):
    kls = [kl for step, kl, _ in rows if step > after]
    return min(kls), max(kls)


@pytest.mark.parametrize("pull", [0.01, 0.3, 5.0])
@pytest.mark.parametrize("rate", [0.02, 0.05])
def test_the_kl_settles_below_the_budget_with_few_shrinkings(pull, rate):
    control, rows = simulate(600, lambda step: pull, rate=rate)
    assert band(rows, after=100)[0] > 0.6 and band(rows, after=400) == pytest.approx(
        [0.85] * 2, 0.1
    )
    assert sum(shrunk for step, _, shrunk in rows if step > 50) <= 0.05 * 550
    assert control.value == pytest.approx(pull * sqrt(0.85) / 2, rel=0.2)  # the forces balance


@pytest.mark.parametrize("importance", [1e-12, 1e12])
def test_the_scale_of_the_importance_does_not_matter(importance):
    found, expected = (simulate(200, importance=each)[1] for each in (importance, 1.0))
    assert [kl for _, kl, _ in found] == pytest.approx([kl for _, kl, _ in expected], rel=1e-6)


def test_a_long_calm_does_not_weaken_the_answer_to_a_late_shift():
    control, rows = simulate(2100, lambda step: 1.0 if step > 2000 else 0.0, rate=0.05)
    assert band(rows, after=2020)[0] > 0.6 and not control.relies_on_shrinking


def test_rarer_measurements_settle_too():
    _, rows = simulate(1500, rate=0.005, every=8)
    assert band(rows, after=1000) == pytest.approx([0.85] * 2, 0.15)


def test_a_penalty_with_no_effect_is_noticed_and_its_value_stays_bounded():
    control, _ = simulate(3000, obeys=0)
    assert control.relies_on_shrinking and control.value <= 1e4


def test_a_capped_strength_does_not_wind_the_value_up():
    control = Control()
    for step in range(1, 100):
        control.update(step, 1, 1.5, 0.85, 1.0, capped=True)
    assert control.value == Control().value


CURVES = {
    "quadratic": lambda factor: 9 * factor**2,
    "barely over": lambda factor: 1.001 * factor**2,
    "huge": lambda factor: 1e12 * factor**2,
    "as both LoRA factors move": lambda factor: 50 * factor**4,
    "saturating": lambda factor: 1.1 * (1 - exp(-50 * factor**2)),
    "with a floor": lambda factor: 0.9 + 4 * factor**2,
    "overflowing": lambda factor: inf if factor > 0.5 else 30 * factor**2,
    "NaN": lambda factor: nan if factor > 0.1 else 300 * factor**2,
}


@pytest.mark.parametrize("name", CURVES)
def test_the_search_ends_just_within_the_budget_at_its_last_measurement(name):
    calls = []
    factor, kl = search(lambda f: calls.append(f) or CURVES[name](f), CURVES[name](1), 1.0)
    assert 0.8 <= kl <= 1 and factor == calls[-1] and kl == CURVES[name](factor)
    assert len(calls) == 1 or name not in ("quadratic", "barely over", "huge")


def test_the_search_takes_the_safe_side_of_a_jump_and_reports_an_unreachable_budget():
    factor, kl = search(lambda f: 5.0 if f > 0.3 else 0.1, 5.0, 1.0)
    assert 0.25 < factor <= 0.3 and kl == 0.1
    assert search(lambda f: 2 + f, 3.0, 1.0) == (0, 2)


def test_probes_estimate_the_whole_and_notice_an_excess_in_any_of_them():
    probes = Probes.dealt([10, 10, 0, 20], most=8, ranks=1)
    assert sorted(probes.positions) == [10, 10, 20]
    sums = [12.0, 4.0, 0.0, 16.0]
    assert probes.record_all(sums) == 0.8
    for batches in probes.batches:
        _, estimate = probes.record_turn([sums[index] for index in batches])
        assert estimate == pytest.approx(0.8) and not probes.may_exceed(1, estimate)
    assert probes.may_exceed(1, probes.record_turn([30.0])[1])
