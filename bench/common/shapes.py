"""The parameter shapes of real models, without the libraries that define them."""

from itertools import pairwise

Shapes = list[tuple[int, ...]]


def _mlp() -> Shapes:
    return [s for a, b in pairwise((784, 400, 400, 10)) for s in ((b, a), (b,))]


def _resnet50() -> Shapes:
    def conv_bn(outputs: int, inputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = conv_bn(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += conv_bn(width, inputs, 1) + conv_bn(width, width, 3)
            shapes += conv_bn(4 * width, width, 1)
            shapes += conv_bn(4 * width, inputs, 1) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def _gpt2(d: int = 768) -> Shapes:
    norm: Shapes = [(d,), (d,)]
    attention: Shapes = [(d, 3 * d), (3 * d,), (d, d), (d,)]
    mlp: Shapes = [(d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    return [(50257, d), (1024, d), *(norm + attention + norm + mlp) * 12, *norm]


def _llama(d: int = 2048) -> Shapes:
    block: Shapes = [(d, d), (d // 4, d), (d // 4, d), (d, d), (d,), (d,)]
    block += [(4 * d, d), (4 * d, d), (d, 4 * d)]
    return [(32000, d), *block * 16, (d,)]


MODELS: dict[str, Shapes] = {
    "mlp": _mlp(),
    "lora": [(8, 768), (768, 8)] * 96,
    "resnet50": _resnet50(),
    "gpt2": _gpt2(),
    "llama1b": _llama(),
}


def shapes_of(name: str) -> Shapes:
    """Returns the shapes for a name in MODELS, or for COUNTxSIZE such as 6x2048x2048."""
    if name in MODELS:
        return MODELS[name]
    count, *sizes = name.split("x")
    return [tuple(int(float(size)) for size in sizes)] * int(count)
