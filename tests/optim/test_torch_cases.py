"""The cases that PyTorch ships for its own optimizers. docs/interface.md lists the differences."""

import copy

import pytest
import torch

import lifelong_kernels as lk
from tests.support.training import assert_weights_close, identical_mlps, train

# This import freezes the flags of torch.backends. The context manager unfreezes them afterwards.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_optimizers

INFOS = [i for i in common_optimizers.optim_db if i.optim_cls.__name__ in ("SGD", "Adam", "AdamW")]
each_info = pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)


@each_info
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_configuration_trains_and_resumes_like_torch(device, info, dtype):
    ours = getattr(lk, info.name)
    cases = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs(device, dtype, info)
    assert len(cases) > 10
    for case in cases:
        model, reference_model = identical_mlps(dtype, device)
        refused = [key for key in ("amsgrad", "differentiable") if case.kwargs.get(key)]
        if refused:
            with pytest.raises(ValueError, match="|".join(refused)):
                ours(model.parameters(), **case.kwargs)
            continue
        optimizer = ours(model.parameters(), **copy.deepcopy(case.kwargs))
        train(model, optimizer, 2)
        resumed = ours(model.parameters())
        resumed.load_state_dict(optimizer.state_dict())
        train(model, resumed, range(2, 5))
        train(
            reference_model,
            info.optim_cls(reference_model.parameters(), **copy.deepcopy(case.kwargs)),
            5,
        )
        assert_weights_close(
            model, reference_model, rtol=1e-5, atol=1e-6, msg=lambda text, c=case: f"{c}: {text}"
        )


@each_info
def test_every_construction_error_matches_torch(info):
    cases = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    cases = [
        c for c in cases if c.error_on == common_optimizers.OptimizerErrorEnum.CONSTRUCTION_ERROR
    ]
    assert len(cases) > 5
    for case in cases:
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        arguments = case.optimizer_error_input
        with expect(case.error_type, match=case.error_regex):
            getattr(lk, info.name)(arguments.params, **arguments.kwargs)
