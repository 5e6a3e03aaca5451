"""The fast path: every sample's gradient from one backward pass over the whole batch.

1. `graph` follows the batch dimension back through the autograd graph, with one function from
   `batch_dim_rules` for each operation. That gives a `sample_index` for each tensor.
   `host_indices` fetches the index tensors that some rules read.
2. `weight_uses` finds each operation that uses a parameter, and its rule in `layer_rules`.
3. During the backward pass, `fast_path` has each rule express the per-sample gradients as
   `factors`, whose squares are summed without forming all of them at once.

To support a new kind of layer, start at `layer_rules`.
"""
