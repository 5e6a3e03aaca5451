"""Unusual models, loaders and batches, and what only a GPU does, as far as a mock can show."""

from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import lifelong_kernels as lk
from lifelong_kernels.distributed import ranks
from lifelong_kernels.importance import batch_cache
from tests.support.architectures import VOCABULARY, Net, llama, llama_model
from tests.support.importance_oracle import (
    assert_importance_close,
    reference_importance,
    single_samples,
)
from tests.support.oracle import assert_same
from tests.support.training import mlp


def batch(*shape, samples=4):
    return torch.randn(samples, *shape).double(), torch.randint(3, (samples,))


def test_a_gradient_taken_inside_the_model():
    def force(m, x):
        with torch.enable_grad():
            energy = m.body((x := x.clone().requires_grad_())[:, 1:]).square().sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    model, data = Net(force, body=mlp()), batch(6)
    assert_importance_close(
        lk.ewc(model, [data]), reference_importance(lk.ewc, model, single_samples(data))
    )


class OneHotRows(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.eye(12).double()[index]


@pytest.mark.parametrize("options", [{"max_samples": 4}, {}])
def test_every_scp_epoch_has_the_same_samples_from_persistent_workers(options, monkeypatch):
    monkeypatch.setattr(import_module("lifelong_kernels.importance.scp"), "EPOCH_BYTES", 1)
    monkeypatch.setattr(batch_cache, "MEMORY_BYTES", 1)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(OneHotRows(), 5, shuffle=True, drop_last=True, **workers)
    importance = lk.scp(nn.Linear(12, 3).double(), loader, **options)["weight"]
    assert importance[0].count_nonzero() == options.get("max_samples", 10)
    assert_same(importance[1:], importance[:2])  # a row for each pass


def test_noise_in_the_backward_pass_keeps_a_model_on_the_fast_path(
    monkeypatch, general_path_params
):
    """As that of attention's atomics."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noisy(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **kwargs or {})
            if "attention" in str(op) and "backward" in str(op):
                Noisy.calls += 1
                return tuple(grad * (1 + 0.05 * torch.randn_like(grad)) for grad in results)
            return results

    model, data, forward, _ = llama()
    with Noisy():
        lk.ewc(model, [data], forward=forward)
    assert Noisy.calls == 2 and not general_path_params


def test_only_contiguous_tensors_on_the_gpu_reach_nccl(monkeypatch):
    from torch._subclasses import FakeTensorMode

    sent = []
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, *_: sent.append(tensor))
    monkeypatch.setattr(ranks.Ranks, "barrier", lambda self: None)  # a fake tensor has no value
    offloaded = ranks.Ranks(mlp(), group="nccl")
    with FakeTensorMode():
        offloaded.reduce(torch.zeros(()), torch.zeros(3, 4).T, torch.zeros(3, 4, device="cuda").T)
    assert len(sent) == 3 and all(tensor.is_cuda and tensor.is_contiguous() for tensor in sent)


def test_a_checkpointed_layer_is_recomputed_once():
    calls = []
    model = Net(
        lambda m, x: torch.utils.checkpoint.checkpoint(m.body, x, use_reentrant=False), body=mlp()
    )
    model.body[0].register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    lk.ewc(model, [batch(5)])
    assert sum(calls) == 2


def test_a_hole_in_the_mask_does_not_start_a_text():
    model, ids = llama_model().double(), torch.randint(1, VOCABULARY, (1, 6))
    mask = torch.tensor([[1, 1, 0, 1, 1, 1]])
    holed = lk.ewc(model, [{"input_ids": ids, "attention_mask": mask}], forward=lk.causal_lm)
    assert_importance_close(holed, lk.ewc(model, [ids[mask == 1][None]], forward=lk.causal_lm))


@pytest.mark.parametrize("options", [{"padding": "valid"}, {"stride": (2,)}], ids=str)
def test_a_convolution_setting_given_once_for_all_dimensions(options):
    model, x = nn.Sequential(nn.Conv2d(2, 16, 3, **options), nn.Flatten()), torch.randn(3, 2, 7, 7)
    torch.testing.assert_close(lk.mas(model, [x]), lk.mas(model, x.split(1)), rtol=1e-4, atol=1e-4)


def test_mas_ignores_numeric_targets_whatever_their_shape():
    model, x = nn.Linear(4, 3).double(), torch.randn(5, 3, 4).double()
    assert_importance_close(lk.mas(model, [(x, torch.randn(5, 3))]), lk.mas(model, [x]))
