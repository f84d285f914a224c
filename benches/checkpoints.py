"""Times checkpoints on their way to PyTorch, and dequantizing on the device, beside their peers.

Usage: python benches/checkpoints.py FOLDER [DEVICE]. With the device `cpu`, the inputs are small.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import binsparse_rs as bsp
import gguf
import torch
from gguf_cpu import random_rows, write
from safetensors.torch import load_file, save_file
from torch import Tensor

GROUP = 128


def timed(
    work: Callable[[], object], queued: int = 1, prepare: Callable[[], None] = lambda: None
) -> float:
    """The median time of one call, in ms, out of `queued` that are waited for together."""
    times = []
    for _ in range(6):
        prepare()
        start = time.perf_counter()
        for _ in range(queued):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / queued)
    return median(times[1:])


def into_fresh_memory(load: Callable[[], object]) -> float:
    """The same for a model, which a program loads once: no memory is kept from the run before."""
    models: list[object] = []

    def free() -> None:
        models.clear()
        bsp.empty_cache()
        torch.cuda.empty_cache()
        # Right after gigabytes are freed, copies to the device lose about 2 ms for each.
        time.sleep(0.2)

    return timed(lambda: models.append(load()), prepare=free)


def on_the_device(work: Callable[[], object]) -> float:
    """The time of one call's kernels, in ms, by the device's own clock."""
    if not torch.cuda.is_available():
        return timed(work)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(20):
            work()
        torch.cuda.synchronize()
    return float(sum(event.device_time_total for event in profile.key_averages())) / 20e3


def half(blocks: Tensor, byte: int) -> Tensor:
    """The `float16` at this byte of each block."""
    return blocks[:, byte : byte + 2].contiguous().view(torch.float16).float()


def fields(packed: Tensor, run: int, bits: int) -> Tensor:
    """The lowest field of `run` bytes, then their next one, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1).flatten(1)


def q4_0(blocks: Tensor) -> Tensor:
    """In PyTorch, as are the three below."""
    return ((fields(blocks[:, 2:], 16, 4).float() - 8) * half(blocks, 0)).bfloat16()


def q4_k(blocks: Tensor) -> Tensor:
    """The second four scales and minimums have their bits in two places."""
    scales, least, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1) * half(blocks, 0)
    least = torch.cat([least & 63, rest >> 4 | least >> 6 << 4], 1) * half(blocks, 2)
    codes = fields(blocks[:, 16:], 32, 4).view(-1, 8, 32)
    return (codes * scales[..., None] - least[..., None]).bfloat16()


def q6_k(blocks: Tensor) -> Tensor:
    """Each code has four bits in one place and two in another."""
    codes = fields(blocks[:, :128], 64, 4) | fields(blocks[:, 128:192], 32, 2) << 4
    scales = blocks[:, 192:208].contiguous().view(torch.int8) * half(blocks, 208)
    return ((codes.view(-1, 16, 16).float() - 32) * scales[..., None]).bfloat16()


def awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Tensor:
    """As `[out, in]`."""
    shifts = torch.arange(8, device=qweight.device, dtype=torch.int32).view(2, 4).T.flatten() * 4
    codes, zeros = ((words[..., None] >> shifts & 15).flatten(1) for words in (qweight, qzeros))
    values = (codes.view(len(zeros), GROUP, -1) - zeros[:, None]) * scales[:, None].float()
    return values.flatten(0, 1).bfloat16().T.contiguous()


def report(name: str, path: Path, peer: Callable[[], Tensor], device: str) -> None:
    """Times all of a file, and then its first tensor from the device."""
    model = bsp.open_all(path)
    size = sum(one["bytes"] for one in model.describe())
    whole = into_fresh_memory(lambda: bsp.open_all(path).to_torch(device, dtype="bfloat16"))
    first = next(iter(model.values())).astype("bfloat16")
    ours = first.to_torch if device == "cpu" else first.upload(device).to_torch
    assert torch.equal(ours().flatten(), peer().flatten())
    call, own, other = timed(ours, 20), on_the_device(ours), on_the_device(peer)
    copy = torch.empty(1 << 28, dtype=torch.uint8, device=device)
    floor = on_the_device(copy.clone) * (size / len(model) + 2 * first.size) / (2 * len(copy))
    print(
        f"{name:8} {size / 1e9:5.2f} GB at {size / whole / 1e6:5.1f} GB/s;  one layer {own:.3f} ms, "
        f"{floor / own:.0%} of the floor, peer {other:.3f} {other / own:4.1f}x;  a call {call:.3f}",
        flush=True,
    )


def main(folder: Path, device: str) -> None:
    """Each model has one layer many times."""
    (outputs, inputs), layers = ((512, 256), 2) if device == "cpu" else ((14336, 4096), 64)
    compiled = (lambda function: function) if device == "cpu" else torch.compile
    folder.mkdir(parents=True, exist_ok=True)
    for function in (q4_0, q4_k, q6_k):
        kind = gguf.GGMLQuantizationType[function.__name__.upper()]
        rows = random_rows(kind, (outputs, inputs))
        write(folder / "model.gguf", {f"{k}.weight": rows for k in range(layers)}, kind)
        blocks = torch.from_numpy(rows).to(device).view(-1, gguf.GGML_QUANT_SIZES[kind][1])
        report(kind.name, folder / "model.gguf", partial(compiled(function), blocks), device)

    words = partial(torch.randint, -(1 << 31), 1 << 31, dtype=torch.int32)
    parts = {
        "qweight": words((inputs, outputs // 8)),
        "qzeros": words((inputs // GROUP, outputs // 8)),
        "scales": torch.rand(inputs // GROUP, outputs).half(),
    }
    path = folder / "model.safetensors"
    save_file({f"{k}.{name}": x.clone() for k in range(layers) for name, x in parts.items()}, path)
    config = {"quantization_config": {"quant_method": "awq", "group_size": GROUP}}
    (folder / "config.json").write_text(json.dumps(config))
    report("AWQ", path, partial(compiled(awq), *(x.to(device) for x in parts.values())), device)

    weight = torch.rand(outputs, inputs).bfloat16()
    save_file({f"{k}.weight": weight.clone() for k in range(layers // 2)}, path)
    report("bfloat16", path, weight.to(device).clone, device)
    speed = path.stat().st_size / into_fresh_memory(partial(load_file, path, device)) / 1e6
    print(f"load_file takes that file at {speed:.1f} GB/s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else "cuda")
