"""Evaluation mode, without the inference-only code paths that `model.eval()` switches on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .._compat.activation_checkpointing import checkpoint_in_any_mode
from .._compat.compiler import is_dynamo_imported
from .._compat.modules import module_buffers, module_parameters
from .precision import disable_tf32_convolutions
from .snapshots import AttributeSnapshot


@contextmanager
def eval_context(model: nn.Module) -> Iterator[None]:
    """Switches dropout off and holds running statistics, but keeps the model differentiable.

    Any change to the modules' attributes inside the block is undone after it.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        disable_tf32_convolutions(undo)
        if is_dynamo_imported():  # a compiled graph would hide its layers
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        # The fused inference path of nn.Transformer skips adapters, and has no backward pass.
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        undo.callback(AttributeSnapshot(model).restore)
        checkpoints = sum(map(checkpoint_in_any_mode, model.modules()))
        for name, module in model.named_modules():
            # A TorchScript module keeps this flag outside its __dict__, and so the snapshot.
            undo.callback(setattr, module, "training", module.training)
            # We do not call eval(), because some LoRA layers merge their weights in it.
            module.training = _needs_training_mode(module)
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0
            tensors = (*module_parameters(module).values(), *module_buffers(module).values())
            if any(map(is_lazy, tensors)):
                module.register_forward_pre_hook(partial(_refuse_lazy, name), prepend=True)
            config = vars(module).get("config")
            if checkpoints and getattr(config, "use_cache", False):
                undo.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False  # or a recomputed layer adds to the KV cache again
        yield


def _needs_training_mode(module: nn.Module) -> bool:
    """In evaluation mode, cuDNN's recurrent layers and bitsandbytes' may have no backward pass."""
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    return isinstance(module, nn.RNNBase) or "bitsandbytes" in packages


def _refuse_lazy(name: str, *_: Any) -> NoReturn:
    raise ValueError(f"the lazy module {name!r} has no weights yet; run the model once first")
