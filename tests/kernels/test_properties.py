"""Property tests: the ops on random layouts and settings, and on malformed arguments."""

import contextlib

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lifelong_kernels as lk
from tests.support import oracle
from tests.support.search import REPEATABLE

shapes = st.lists(st.integers(0, 6), max_size=3) | st.tuples(st.integers(1, 300))


@st.composite
def strided_tensors(draw, shape, dtype, device):
    """Random values at any offset, with dimensions in any order, and sometimes with gaps."""
    order = draw(st.permutations(range(len(shape))))
    stride, offset = draw(st.sampled_from([1, 1, 2])), draw(st.integers(0, 5))
    strides = [0] * len(shape)
    for dim in order:
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return torch.rand(offset + stride).to(device, dtype).as_strided(shape, strides, offset)


@settings(REPEATABLE, max_examples=40)
@given(st.data())
def test_any_layout_and_options_match_the_oracle(target, data):
    torch.manual_seed(0)
    rows = []
    for shape in data.draw(st.lists(shapes, min_size=1, max_size=1 if target.interpreted else 4)):
        dtype = data.draw(st.sampled_from(oracle.DTYPES))
        state = torch.promote_types(dtype, torch.float32)
        rows.append(
            [data.draw(strided_tensors(shape, d, target.device)) for d in [dtype] * 2 + [state] * 4]
        )
    params, grads, m, v, b, anchors = map(list, zip(*rows, strict=True))
    choices = {"lr": [0, 0.01, 0.3], "weight_decay": [0, 0.1], "strength": [0, 0.01, 3]}
    options = {key: data.draw(st.sampled_from(values)) for key, values in choices.items()}
    extras = {"importances": b, "anchors": anchors, "backend": target.backend}
    if data.draw(st.booleans()):
        options |= {"momentum": data.draw(st.floats(0, 0.99)), "nesterov": data.draw(st.booleans())}
        expected = [oracle.momentum(*row[:3], *row[4:], **options) for row in rows]
        lk.ops.apply_momentum_(params, grads, m, **options, **extras)
    else:
        t = data.draw(st.integers(1, 10**6))
        options |= {"betas": (data.draw(st.floats(0, 0.9)), 0.9), "eps": 0.1}
        expected = [oracle.adamw(*row, t=t, **options) for row in rows]
        steps = [torch.tensor(t - 1.0, dtype=torch.float64, device=target.device) for _ in rows]
        lk.ops.apply_adam_(params, grads, m, v, steps, decoupled=True, **options, **extras)
    for row, results in zip(rows, expected, strict=True):
        for actual, wanted in zip((row[0], *row[2:]), results, strict=False):
            oracle.assert_near(actual, wanted)


def tensor_with_shrunk_storage(count):
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(count)
    return tensor


ODD_TENSORS = [
    *(
        lambda d=d: torch.ones(4, dtype=d)
        for d in (*oracle.DTYPES, torch.int16, torch.cfloat, torch.bool)
    ),
    *(lambda n=n: torch.ones(n, dtype=torch.float64) for n in ((), 0, 5, (2, 2))),
    *(lambda n=n: tensor_with_shrunk_storage(n) for n in (0, 15)),
    lambda: lk.ops.ABSENT,
    lambda: torch.ones(1).expand(4),
    lambda: torch.ones(9)[1::2],
    lambda: torch.ones(4).to_sparse(),
    lambda: torch.ones(4).to_mkldnn(),
    lambda: torch.ones(2, 2).to_sparse_csr(),
    lambda: torch.ones(4, device="meta"),
    lambda: torch.ones(4, dtype=torch.cfloat).conj().imag,
    lambda: torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1),
    lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(3)]),
    lambda: torch.tensor(torch.nan, dtype=torch.float64),
    lambda: torch.tensor(-1e300, dtype=torch.float64),
]
odd_tensors = st.sampled_from(ODD_TENSORS).map(lambda make: make())
ODD_ARGUMENTS = {
    "List[Tensor]": st.lists(odd_tensors, min_size=2, max_size=2)
    | st.lists(odd_tensors, max_size=3),
    "List[float]": st.lists(st.floats(), max_size=14),
    "List[int]": st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-1, 3), max_size=3),
    "Optional[Tensor]": odd_tensors,
    "float": st.floats(),
    "bool": st.just(True),
    "str": st.text(max_size=2),
}
OPS = [
    "apply_momentum_",
    "apply_adam_",
    "add_penalty_grad_",
    "penalty_value",
    "fold_",
    "squared_norm",
]


@settings(REPEATABLE, max_examples=1500)
@given(st.sampled_from(OPS), st.data())
def test_a_malformed_call_raises_or_stays_within_its_tensors(name, data):
    op, padded_buffers = getattr(torch.ops.lifelong_kernels, name).default, []

    def padded_tensor():
        padded_buffers.append(torch.ones(20))
        return padded_buffers[-1][8:12]

    defaults = {
        **{key: [] for key in ("corrections", "lrs", "group_sizes")},
        "grad_scale": None,
        "found_inf": None,
        "stochastic": False,
        "online": False,
        "strength": 1.0,
        "decay": 1.0,
        "backend": "auto",
        "steps": [torch.zeros((), dtype=torch.float64) for _ in range(2)],
        "settings": [0.5] * (7 if "adam" in name else 6),
    }
    schema = op._schema.arguments
    arguments = [
        defaults[a.name] if a.name in defaults else [padded_tensor(), padded_tensor()]
        for a in schema
    ]
    op(*arguments)
    for index in data.draw(st.lists(st.integers(0, len(schema) - 1), min_size=1, max_size=3)):
        arguments[index] = data.draw(ODD_ARGUMENTS[str(schema[index].type)])
    with contextlib.suppress(ValueError, RuntimeError):
        op(*arguments)
    assert all((buffer[:8] == 1).all() and (buffer[12:] == 1).all() for buffer in padded_buffers)
