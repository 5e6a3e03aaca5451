"""The time that each further tensor adds to a step: the slope between two counts of tiny ones."""

import lifelong_kernels as lk
from lifelong_kernels.timing import Timing, interleaved, ratio

from ..common import peers, report
from ..common.problem import Problem
from ..common.shapes import shapes_of


def main(argv: list[str]) -> None:
    args = report.parser(__doc__, "host", rounds=31).parse_args(argv)
    out = report.Report(args.csv, args.device)
    for kind, settings in peers.SETTINGS.items():
        for counts in ((100, 1000), (1000, 10000)):
            problems = [Problem(shapes_of(f"{count}x16"), args.device) for count in counts]
            steps = {
                str(p.count): getattr(lk, kind)(p.params, **settings, penalty=p.penalty()).step
                for p in problems
            }
            few, many = interleaved(steps, args.device, args.rounds).values()
            extra = tuple(1e3 * (b - a) for a, b in zip(few.rounds, many.rounds, strict=True))
            tensors = (counts[1] - counts[0],) * args.rounds
            us, low, high = ratio(Timing(0, 0, 0, extra), Timing(0, 0, 0, tensors))
            out.add(
                suite=f"{kind}+penalty", few=counts[0], many=counts[1], us=us, low=low, high=high
            )
