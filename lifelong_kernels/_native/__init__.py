"""Loads the compiled extension, and holds what its kernels work on: tables and flat buffers."""
