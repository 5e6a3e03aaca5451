"""What FSDP2 knows of the modules that it has sharded."""

from typing import Any

from torch import nn

from .modules import module_members


def compiled_wrappers(model: nn.Module) -> list[nn.Module]:
    """The results of `torch.compile(model)` that were then sharded, as Trainer does it.

    The model has no reference to them, but torch lists all modules that it has sharded.
    """
    from torch.distributed._composable_state import _module_state_mapping

    return [m for m in _module_state_mapping if module_members(m)[0].get("_orig_mod") is model]


def precision_policy(module: Any) -> Any:
    """The `MixedPrecisionPolicy` that a sharded module's hooks apply."""
    return module._get_fsdp_state()._mp_policy
