"""Compares the error of each preset with that of its own tool, on the linear layers of a model.

Usage: python benches/presets.py BINSPARSE MODEL.safetensors

It needs PyTorch, gguf, bitsandbytes, torchao and safetensors, all on the CPU.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bitsandbytes.functional as bnb
import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

RoundTrip = Callable[[torch.Tensor], torch.Tensor]


def by_gguf(name: str, weight: torch.Tensor) -> torch.Tensor:
    kind = gguf.GGMLQuantizationType[name]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def by_torchao_mx(weight: torch.Tensor) -> torch.Tensor:
    return MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32)


def by_torchao_nv(weight: torch.Tensor) -> torch.Tensor:
    scale = per_tensor_amax_to_scale(weight.abs().max())
    return NVFP4Tensor.to_nvfp4(weight, 16, per_tensor_scale=scale).dequantize(torch.float32)


def by_bitsandbytes(weight: torch.Tensor) -> torch.Tensor:
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4"))


def by_us(command: str, scheme: str, weight: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "weight.npy"), Path(folder, "restored.npy")
        np.save(source, weight.numpy())
        arguments = [command, "load", str(source), "--quantize", scheme, "-o", str(result)]
        subprocess.run(arguments, check=True, capture_output=True)
        return torch.from_numpy(np.load(result))


PEERS: list[tuple[str, str, RoundTrip]] = [
    ("q4_0", "gguf", partial(by_gguf, "Q4_0")),
    ("q4_1", "gguf", partial(by_gguf, "Q4_1")),
    ("q8_0", "gguf", partial(by_gguf, "Q8_0")),
    ("mxfp4", "gguf", partial(by_gguf, "MXFP4")),
    ("mxfp4", "torchao", by_torchao_mx),
    ("nvfp4", "torchao", by_torchao_nv),
    ("nf4", "bitsandbytes", by_bitsandbytes),
]


def errors(layers: list[torch.Tensor], round_trip: RoundTrip) -> np.ndarray:
    """The relative error of each layer."""
    wide = [(layer.double(), round_trip(layer).double()) for layer in layers]
    return np.array([float((exact - near).norm() / exact.norm()) for exact, near in wide])


def main(command: str, model: str) -> None:
    tensors = load_file(model)
    layers = [tensors[name].float() for name in sorted(tensors) if name.endswith("proj.weight")]
    print(f"{len(layers)} layers: the mean relative error, and the largest ratio in any layer")
    for scheme, peer, round_trip in PEERS:
        ours, theirs = errors(layers, partial(by_us, command, scheme)), errors(layers, round_trip)
        print(
            f"{scheme:6} {ours.mean():.6f}  {theirs.mean():.6f} {peer:13} {max(ours / theirs):.6f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
