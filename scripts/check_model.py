"""Takes SmolLM2-135M through llama.cpp, the gguf package and transformers, and through ours.

Usage: python scripts/check_model.py BINSPARSE LLAMA_BIN FOLDER. LLAMA_BIN holds llama.cpp's
programs. The model is downloaded, and all files go into FOLDER, which must be new.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

LAYERS = "--match", "*_proj.weight"


def run(*command: object) -> str:
    """What the command prints."""
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def write_gguf(model: Path, path: str) -> None:
    """The model as llama.cpp names and orders it, in `float32`."""
    config = json.loads((model / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    words: Any = json.loads((model / "tokenizer.json").read_text())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in words["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(model / "model.safetensors").items():
        values = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            pairs = values.reshape(-1, 2, head // 2, values.shape[1]).swapaxes(1, 2)
            values = pairs.reshape(values.shape)
        writer.add_tensor(str(names.get_name(name, (".weight",))), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def check_gguf(binsparse: Path, llama: Path, model: Path) -> None:
    """We read llama.cpp's Q4_K_M exactly, and it runs our q4_0."""
    write_gguf(model, "f32.gguf")
    run(llama / "llama-quantize", "f32.gguf", "q4_k_m.gguf", "Q4_K_M")
    run(binsparse, "convert", "q4_k_m.gguf", "values.safetensors", "--dtype", "float32")
    ours, tensors = load_file("values.safetensors"), gguf.GGUFReader("q4_k_m.gguf").tensors
    for one in tensors:
        theirs = gguf.dequantize(one.data, one.tensor_type)
        assert np.array_equal(ours[one.name].numpy().view(np.uint32), theirs.view(np.uint32))
    print(f"Q4_K_M: all {len(tensors)} tensors equal the gguf package's, bit for bit")

    matrices = [f"--match=*{name}.weight" for name in ("attn_?", "attn_output", "ffn_[gud]*")]
    run(binsparse, "convert", "f32.gguf", "q4_0.gguf", *matrices, "--quantize", "q4_0")
    text = run(llama / "llama-simple", "-m", "q4_0.gguf", "-n", 8, "Monday, Tuesday, Wednesday,")
    assert "Thursday, Friday" in text, text
    print(f"llama.cpp runs our q4_0: {text.strip()!r}")


def check_transformers(binsparse: Path, model: Path) -> None:
    """Our compressed-tensors folder gives the logits of its dequantized weights."""
    packing = "--quantize", "q4_0", "--packing", "compressed-tensors"
    run(binsparse, "convert", model, "packed/", *LAYERS, *packing)
    run(binsparse, "convert", "packed", "plain/", "--dtype", "float32")
    with torch.no_grad():
        packed, plain = (
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
                torch.arange(100, 132)[None]
            ).logits
            for folder in ("packed", "plain")
        )
    assert torch.equal(packed, plain)
    print("transformers loads our compressed-tensors folder, and the logits are equal")


def check_pruned(binsparse: Path, model: Path) -> None:
    """With three quarters of its blocks pruned, the model is stored as BSR and comes back."""
    weights = load_file(model / "model.safetensors")
    for name in (name for name in weights if name.endswith("_proj.weight")):
        norms = weights[name].float().unfold(0, 16, 16).unfold(1, 16, 16).norm(dim=(2, 3))
        kept = (norms > norms.quantile(0.75)).repeat_interleave(16, 0).repeat_interleave(16, 1)
        weights[name] = weights[name].where(kept, 0)
    save_file(weights, "pruned.safetensors")
    run(
        binsparse, "convert", "pruned.safetensors", "bsr.safetensors", *LAYERS, "--format=bsr:16x16"
    )
    run(binsparse, "convert", "bsr.safetensors", "back.safetensors", *LAYERS, "--format=dense")
    assert all(torch.equal(x, weights.pop(k)) for k, x in load_file("back.safetensors").items())
    assert not weights
    sizes = [os.path.getsize(f"{name}.safetensors") / 1e6 for name in ("pruned", "bsr")]
    print(f"BSR comes back exactly: {sizes[0]:.0f} MB were {sizes[1]:.0f} MB")


def main(binsparse: Path, llama: Path, folder: Path) -> None:
    """Prints a line for each check that passes."""
    wanted = ["*.json", "model.safetensors"]
    model = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
    folder.mkdir()
    os.chdir(folder)
    check_gguf(binsparse, llama, model)
    check_transformers(binsparse, model)
    check_pruned(binsparse, model)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
