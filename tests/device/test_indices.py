"""Running a sample alone must send no bad index to a kernel, as that ends a CUDA process.

On the stand-in, a fixture in conftest.py fails any test in which that happens.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lifelong_kernels as lk
from lifelong_kernels.execution import trees
from tests.support.architectures import Net
from tests.support.importance_oracle import each_estimator

EDGES = torch.tensor([[0, 1, 2, 3, 4, 5, 5], [1, 2, 3, 4, 5, 0, 2]])


class Graph(nn.Module):
    """Each node is a sample. The neighbours' features enter where no gradient flows."""

    def __init__(self, gather):
        super().__init__()
        self.layer, self.gather = nn.Linear(5, 3), gather
        self.register_buffer("edges", EDGES)

    def forward(self, x, edges=None):
        sources, targets = self.edges if edges is None else edges
        return self.layer(x.index_add(0, targets, self.gather(x, sources)))


GATHERS = {
    "index": lambda x, rows: x[rows],
    "index_select": lambda x, rows: x.index_select(0, rows),
    "take": lambda x, rows: x.take(rows * 5)[:, None].expand(-1, 5),
}
BATCHES = {"in the batch": lambda x: {"x": x, "edges": EDGES}, "in the model": lambda x: x}


@each_estimator
@pytest.mark.parametrize("gather", GATHERS)
@pytest.mark.parametrize("edges", BATCHES)
def test_a_graphs_edges_never_point_past_its_nodes(accelerator, edges, gather, method):
    model, x = Graph(GATHERS[gather]).double(), torch.randn(6, 5).double()
    batches = [(BATCHES[edges](x), torch.randint(3, (6,)))] * 2
    expected = method(model, batches)
    on_device = trees.mapped(lambda tensor: tensor.to(accelerator), batches)
    assert_close(method(model.to(accelerator), on_device), expected, check_device=False)


def test_samples_are_still_run_alone_if_the_range_of_some_indices_is_unknown(accelerator):
    def function(model, x):
        pooled, places = F.max_pool1d(x - x.mean(0), 2, return_indices=True)
        return model.layer(F.max_unpool1d(pooled, places, 2))

    model, x = Net(function, layer=nn.Linear(4, 3)), torch.randn(5, 4)
    expected = lk.mas(model, x.split(1))
    assert_close(lk.mas(model.to(accelerator), [x]), expected, check_device=False)
