"""Host time that each further tensor adds to a step of our optimizers.

    python -m bench host

The tensors have 16 weights each, so their arithmetic takes next to no time. A step on `few` tensors
is compared with a step on `many`. `us` is the difference in microseconds for each tensor, and `low`
and `high` are its 95% interval.
"""

import lifelong_kernels as lk
from lifelong_kernels.timing import interleaved, ratio

from ..common import options, peers
from ..common.problem import Problem
from ..common.report import Report
from ..common.shapes import shapes_of


def main(argv: list[str]) -> None:
    args = options.timing_parser(__name__, __doc__, rounds=31).parse_args(argv)
    report = Report(args.csv, args.device)
    for optimizer, settings in peers.SETTINGS.items():
        optimizer_class = getattr(lk, optimizer)
        for few, many in ((100, 1000), (1000, 10000)):
            problems = [Problem(shapes_of(f"{count}x16"), args.device) for count in (few, many)]
            steps = {
                name: optimizer_class(problem.params, **settings, penalty=problem.penalty()).step
                for name, problem in zip(("few", "many"), problems, strict=True)
            }
            short, long = interleaved(steps, args.device, args.rounds).values()
            # `ratio` divides round by round, and gives the median with its interval.
            added_us = tuple(1e3 * (b - a) for a, b in zip(short.rounds, long.rounds, strict=True))
            added_tensors = (many - few,) * args.rounds
            us, low, high = ratio(
                long._replace(rounds=added_us), long._replace(rounds=added_tensors)
            )
            report.add(suite=f"{optimizer}+penalty", few=few, many=many, us=us, low=low, high=high)
