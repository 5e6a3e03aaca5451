"""Sharded tensors and collectives. In a single process, all of this passes values through."""
