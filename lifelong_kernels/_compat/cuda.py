"""Private names of torch.cuda."""

import torch


def stall_gpu(cycles: int) -> None:
    """Queues a kernel that keeps the current stream busy for this many GPU clock cycles."""
    torch.cuda._sleep(cycles)
