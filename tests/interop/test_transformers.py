"""The folders that we write, as transformers and compressed-tensors load them."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

TOKENS = torch.tensor([[1, 5, 9, 2]])
ATTENTION, MLP = "*self_attn.*.weight", "*mlp.*.weight"


def logits(folder, dtype):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(TOKENS).logits


@pytest.mark.parametrize(
    ("attention", "mlp", "dtype"),
    [
        ("q4_0", "q4_0", torch.float32),
        ("q8s", "q2s --block 16", torch.float32),
        ("e4m3 --block 32,32", "q8_0", torch.float32),
        # compressed-tensors computes with floats of 4 bits in this type alone.
        ("mxfp4", "mxfp4", torch.bfloat16),
    ],
)
def test_logits_equal_those_of_the_dequantized_weights(cli, attention, mlp, dtype):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 16, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained("model")
    cli("convert", "model", "model/", "--match", ATTENTION, "--quantize", *attention.split())
    packing = "--packing", "compressed-tensors"
    cli("convert", "model", "packed", "--match", MLP, "--quantize", *mlp.split(), *packing)
    cli("convert", "packed", "plain/", "--dtype", "float32")
    assert "model.layers.0.mlp.up_proj.weight_packed" in load_file("packed/model.safetensors")
    assert torch.equal(logits("packed", dtype), logits("plain", dtype))
