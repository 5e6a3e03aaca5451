"""Records fixtures/apply_momentum.npz. Needs `pip install tensorflow-cpu`; the tests do not."""

from pathlib import Path

import numpy as np
import tensorflow as tf

SIZE, STEPS, LR, MOMENTUM = 83, 6, 0.037, 0.93

random = np.random.default_rng(0)
arrays = {"lr": LR, "momentum": MOMENTUM, "version": tf.__version__}
for dtype in ("float32", "float64"):
    start = arrays[f"{dtype}_start"] = random.normal(size=SIZE).astype(dtype)
    sizes = 10.0 ** random.uniform(-4, 2, size=SIZE)
    grads = arrays[f"{dtype}_grads"] = (random.normal(size=(STEPS, SIZE)) * sizes).astype(dtype)
    for nesterov in (False, True):
        var, accum = tf.Variable(start), tf.Variable(np.zeros_like(start))
        history = []
        for grad in grads:
            tf.raw_ops.ResourceApplyMomentum(
                var=var.handle,
                accum=accum.handle,
                lr=tf.constant(LR, dtype),
                grad=grad,
                momentum=tf.constant(MOMENTUM, dtype),
                use_nesterov=nesterov,
            )
            history.append([var.numpy(), accum.numpy()])
        arrays[f"{dtype}_{nesterov}"] = np.array(history)
np.savez_compressed(Path(__file__).parents[1] / "fixtures/apply_momentum.npz", **arrays)
