"""Has other libraries accept the stand-in, where they know devices only by name."""

import os

import safetensors.torch


def install(device_type):
    load_file = safetensors.torch.load_file

    def load_through_the_host(filename, device="cpu", **options):
        return {name: each.to(device) for name, each in load_file(filename, **options).items()}

    safetensors.torch.load_file = load_through_the_host
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{device_type}:0"
