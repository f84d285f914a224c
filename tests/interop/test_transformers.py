"""The folders that we write, as transformers and compressed-tensors load them."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2Model,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    T5Config,
    T5Model,
)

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
    packing = "--packing", "compressed-tensors"
    first = "convert", "model", "model/", "--match", ATTENTION, "--quantize", *attention.split()
    assert "compressed-tensors" in cli(*first, status=1)
    everything = "convert", "model", "all/", "--quantize", "q4_0", *packing
    assert "it is an embedding" in cli(*everything, status=1)
    cli(*first, *packing)
    cli("convert", "model", "packed", "--match", MLP, "--quantize", *mlp.split(), *packing)
    cli("convert", "packed", "plain/", "--dtype", "float32")
    assert "model.layers.0.mlp.up_proj.weight_packed" in load_file("packed/model.safetensors")
    assert torch.equal(logits("packed", dtype), logits("plain", dtype))


def test_experts_have_a_width_of_their_own(cli):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "moe_intermediate_size": 32,
        "head_dim": 32,
    }
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = Qwen3MoeConfig(**sizes, **counts, vocab_size=16, num_experts=2, num_experts_per_tok=2)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    packing = "--packing", "compressed-tensors"
    cli("convert", "model", "a/", "--match", "*attn.?_proj.weight", "--quantize", "q4_0", *packing)
    cli("convert", "a", "packed/", "--match", "*experts*.weight", "--quantize", "q8_0", *packing)
    cli("convert", "packed", "plain/", "--dtype", "float32")
    found, expected = logits("packed", torch.float32), logits("plain", torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    mixed = "--match", "*experts.0*.weight", "--quantize", "q4_0"
    assert "all experts" in cli("convert", "packed", "b/", *mixed, *packing, status=1)


def test_layers_that_would_load_as_random_weights_are_refused(cli):
    sizes = {"vocab_size": 32, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 1}
    GPT2Model(GPT2Config(**sizes)).save_pretrained("gpt")
    sizes = {"vocab_size": 32, "d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 1}
    T5Model(T5Config(**sizes, num_heads=1)).save_pretrained("t5")
    for model, glob, cause in [
        ("gpt", "*_proj.weight", "Conv1D"),
        ("gpt", "wte.weight", "embedding"),
        ("t5", "shared.weight", "embedding"),
        ("t5", "*relative_attention_bias.weight", "embedding"),
    ]:
        packing = "--quantize", "q8_0", "--packing", "compressed-tensors"
        assert cause in cli("convert", model, "out/", "--match", glob, *packing, status=1)
