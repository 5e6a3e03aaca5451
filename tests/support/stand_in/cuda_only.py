"""Gives the stand-in the ops that only CUDA has, and sends it down the branches for CUDA."""

from functools import partial

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def _attention(query, key, value, bias, _, dropout=0.0, causal=False, *, scale=None):
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    results = kernel(query, key, value, dropout, causal, attn_mask=bias, scale=scale)
    seed, offset = (torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2))
    return *results, seed, offset


def _attention_backward(
    grad, query, key, value, bias, output, logsumexp, _seed, _offset, dropout, _, causal=False,
    *, scale=None,
):  # fmt: skip
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
    tensors = grad, query, key, value, output, logsumexp
    return *kernel(*tensors, dropout, causal, attn_mask=bias, scale=scale), None


def _product_in_dtype(product, *args, **kwargs):
    """The overload with `out_dtype`."""
    *added, left, right, dtype = args
    assert left.dtype == right.dtype and dtype in (left.dtype, torch.float32)
    return product(*(tensor.to(dtype) for tensor in (*added, left, right)), **kwargs)


def _histogram(values, *args):
    """On CUDA `histc` takes integers too, and transformers counts each expert's tokens with it."""
    counts = values.new_empty(0, dtype=torch.float64)
    return torch.histc(values.double(), *args, out=counts).to(values.dtype)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    terms = from_input, from_hidden, input_bias, hidden_bias
    write, keep, update, read = sum(term for term in terms if term is not None).chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * update.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def install():
    kernels = {
        "_scaled_dot_product_efficient_attention": _attention,
        "_scaled_dot_product_efficient_attention_backward": _attention_backward,
        "histc": _histogram,
    }
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in ("dtype", "dtype_out"):
            kernels[f"{name}.{overload}"] = partial(_product_in_dtype, getattr(torch, name))
    for name, kernel in kernels.items():
        _library.impl(name, kernel, "PrivateUse1")
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")  # and its gradient
    # Otherwise Module.to makes new Parameters and unties weights, which it does not on CUDA.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_has_compatible_shallow_copy_type", lambda a, b: a.is_meta == b.is_meta, key)

    # A test of `device.type == "cuda"` cannot be redirected like these.
    device_type = torch.accelerator.current_accelerator().type
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type == device_type)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.accelerator.empty_cache = lambda: None  # torch's insists on a caching allocator
