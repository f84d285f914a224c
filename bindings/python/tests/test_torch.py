"""To and from PyTorch. `scripts/test-cuda` runs these again with `BINSPARSE_DEVICE=cuda`."""

import os
import pickle
import re
from pathlib import Path

import binsparse_rs as bsp
import numpy as np
import pytest
import torch

DEVICE = os.environ.get("BINSPARSE_DEVICE", "cpu")
BSR = Path(__file__).parents[3] / "fixtures" / "bsr_11x37.bsp.h5"
TYPES = """bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128
    float8_e4m3fn float8_e5m2"""
LAYOUTS = [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def same(found, expected):
    def bits(tensor):
        return tensor.cpu().flatten().contiguous().view(torch.uint8)

    alike = (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return alike and found.device.type == DEVICE and torch.equal(bits(found), bits(expected))


def pruned(*shape):
    values = torch.arange(1.0, np.prod(shape) + 1).reshape(shape)
    return values * (values % 7 < 2)


def to_torch(tensor):
    return tensor.to_torch() if isinstance(tensor, bsp.DeviceTensor) else tensor.to_torch(DEVICE)


def test_the_manual_runs():
    page = (BSR.parents[1] / "docs/torch.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})  # noqa: S102


@pytest.mark.parametrize("name", TYPES.split())
def test_dense_tensors_keep_their_type(name):
    whole = pruned(6, 10).to(getattr(torch, name)).to(DEVICE)
    for x in (whole, whole.T, whole[1:, 3::2], whole[2, 3], whole[:0], whole[:1].expand(3, 10)):
        assert same(to_torch(bsp.from_array(x)), x)
        assert same(to_torch(pickle.loads(pickle.dumps(bsp.from_array(x)))), x)
        bsp.save("x.bsp.h5", x)
        assert same(bsp.open("x.bsp.h5").to_torch(DEVICE), x)


def test_a_view_and_a_cast_of_a_file():
    expected = torch.from_numpy(bsp.open(BSR).to_numpy()).T
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        found = bsp.open(BSR).T.astype(dtype).to_torch(torch.device(DEVICE))
        assert same(found, expected.to(dtype)) and found.is_contiguous()
    with pytest.raises(bsp.RequestError, match="1000000.* to float16"):
        bsp.from_array(torch.tensor([1.0, 1e6])).astype("float16").to_torch(DEVICE)


def test_packed_and_quantized_tensors_give_their_values():
    codes = bsp.from_array(pruned(4, 64)).quantize("q4_0")
    assert same(codes.to_torch(DEVICE), torch.from_numpy(codes.to_numpy()))
    small = torch.arange(-8, 7, dtype=torch.int8)
    assert same(bsp.from_array(small).astype("int4").to_torch(DEVICE), small)


def test_casts_and_quantizing_work_wherever_a_tensor_is():
    x = pruned(4, 64)
    for change in (
        lambda tensor: tensor.astype(torch.bfloat16),
        lambda tensor: tensor.astype("int64"),
        lambda tensor: tensor[:1, :7].astype("int4"),
        lambda tensor: tensor.quantize("mxfp4"),
    ):
        expected = change(bsp.from_array(x % 8)).to_torch()
        assert same(to_torch(change(bsp.from_array((x % 8).to(DEVICE)))), expected)


def test_gradients_and_lazy_conjugates_are_resolved():
    weight = torch.nn.Parameter(pruned(3, 4).to(DEVICE))
    assert same(to_torch(bsp.from_array(weight)), weight.detach())
    z = torch.complex(weight.detach(), weight.detach()).conj()
    assert same(to_torch(bsp.from_array(z)), z.resolve_conj())
    assert same(to_torch(bsp.from_array(z.imag)), -weight.detach())
    with pytest.raises(bsp.RequestError, match="meta"):
        bsp.from_array(torch.empty(3, device="meta"))


def test_the_result_is_the_callers_own():
    x = pruned(4, 4).bfloat16()
    for source in (x, x.to_sparse_csr()):
        result = bsp.from_array(source).to_torch(DEVICE, sparse=source.layout != torch.strided)
        (result if result.layout == torch.strided else result.values()).zero_()
        assert torch.equal(source.to_dense(), pruned(4, 4).bfloat16())
    x = pruned(4, 4)
    assert np.array_equal(bsp.from_array(x).T.to_numpy(out=x.numpy()), pruned(4, 4).T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.bool])
@pytest.mark.parametrize("layout", [torch.sparse_coo, *LAYOUTS[:3]])
def test_sparse_layouts_stay(layout, dtype):
    dense = pruned(6, 8).to(dtype)
    block = (2, 4) if layout == torch.sparse_bsr else None
    bsp.save("x.bsp.h5", dense.to_sparse(layout=layout, blocksize=block).to(DEVICE))
    found = bsp.open("x.bsp.h5").to_torch(DEVICE, sparse=True)
    assert found.layout == layout and found.device.type == DEVICE
    assert same(found.cpu().to_dense().to(DEVICE), dense)


def test_a_sparse_result_in_another_format_or_none():
    tensor = bsp.open(BSR)
    for sparse, layout in [
        (True, torch.sparse_csr),
        ("csc", torch.sparse_csc),
        (torch.sparse_coo,) * 2,
    ]:
        found = tensor.to_torch(DEVICE, sparse)
        assert found.layout == layout and same(found.to_dense(), tensor.to_torch())
    cube = tensor.reshape(11, 1, 37)
    assert same(cube.to_torch(DEVICE, sparse=True).to_dense(), cube.to_torch())
    with pytest.raises(bsp.RequestError, match="overhang"):
        tensor.to_torch(DEVICE, sparse="bsr:4x4")
    with pytest.raises(bsp.RequestError, match='"cuda:1"'):
        tensor.to_torch("mps")


@pytest.mark.parametrize("dense_axes", [(), (3,), (2, 3)])
@pytest.mark.parametrize("batches", [(), (2,), (3, 2)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_and_dense_dimensions(layout, batches, dense_axes):
    # Each batch must have as many entries, so they share a pattern, shifted by whole blocks.
    pattern = torch.tensor([[1, 0, 0], [0, 0, 1], [0, 0, 0], [1, 1, 0]])
    pattern = pattern.repeat_interleave(2, 0).repeat_interleave(3, 1)
    masks = torch.stack([pattern.roll(2 * k, 0) for k in range(int(np.prod(batches)))])
    shape = (*batches, 8, 9, *dense_axes)
    dense = torch.rand(shape) * masks.reshape(*batches, 8, 9, *[1] * len(dense_axes))
    block = (2, 3) if layout in LAYOUTS[2:] else None
    x = dense.to_sparse(layout=layout, blocksize=block, dense_dim=len(dense_axes))
    bsp.save("x.bsp.h5", x.to(DEVICE))
    saved = bsp.open("x.bsp.h5")
    assert saved.descriptor["binsparse"]["number_of_stored_values"] == x.values().numel()
    assert same(saved.to_torch(DEVICE), dense)


@pytest.mark.parametrize("dense_axes", [(), (2,)])
def test_uncoalesced_entries_are_summed(dense_axes):
    indices, values = [[2, 0, 2], [1, 3, 1]], pruned(3, *dense_axes) + 1
    x = torch.sparse_coo_tensor(indices, values, (3, 4, *dense_axes), check_invariants=True)
    assert same(pickle.loads(pickle.dumps(bsp.from_array(x))).to_torch(DEVICE), x.to_dense())


@pytest.mark.parametrize("unit", [torch.uint8, torch.int32])
def test_a_callers_codes_and_scales(unit):
    codes = torch.randint(16, (6, 32), dtype=torch.uint8)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(unit).to(DEVICE)
    scales, zeros = torch.rand(6, 2).bfloat16(), torch.randint(16, (6, 2), dtype=torch.uint8)
    steps = codes.float() - zeros.repeat_interleave(16, 1)
    expected = steps * scales.float().repeat_interleave(16, 1)

    tensor = bsp.from_packed(packed, "uint4", scales.to(DEVICE), zeros=zeros)
    assert isinstance(tensor, bsp.DeviceTensor) == (DEVICE == "cuda")
    assert same(to_torch(pickle.loads(pickle.dumps(tensor))), expected)
    bsp.save("codes.bsp.h5", tensor)
    assert bsp.open("codes.bsp.h5").element_type == "packed[uint4]"
    assert same(bsp.open("codes.bsp.h5").to_torch(DEVICE), expected)

    down = bsp.from_packed(packed.T, "uint4", scales.T, zeros=zeros.T, axis=0)
    assert same(to_torch(down), expected.T)
    cut = bsp.from_packed(packed, "uint4", scales, zeros=zeros, shape=(6, 31), block=16)
    assert same(to_torch(cut), expected[:, :31])
    table = np.linspace(-1, 1, 16, dtype=np.float32)
    looked_up = bsp.from_packed(packed, "uint4", 2.0, table=table)
    assert same(to_torch(looked_up), torch.from_numpy(table[codes.numpy()] * 2))

    powers = torch.tensor([[126, 130]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    for scale, factor in [(powers, [0.5, 8]), (torch.tensor(2.0).double(), [2.0, 2])]:
        scaled = bsp.from_packed(packed, "uint4", scale.to(DEVICE))
        assert same(to_torch(scaled), codes * torch.tensor(factor).repeat_interleave(16))
    assert bsp.from_packed(packed[:0], "uint4", 1.0).shape == (0, 32)
    assert bsp.from_array(powers.to(DEVICE)).to_numpy().tolist() == [[0.5, 8]]

    for wrong, words in [
        ({"block": 8}, "blocks of"),
        ({"block": 0}, "1 or more"),
        ({"shape": (6, 40)}, "cannot be"),
        ({"offsets": np.array([0.1])}, "rounded"),
    ]:
        with pytest.raises(bsp.RequestError, match=words):
            bsp.from_packed(packed, "uint4", scales, **wrong)
    with pytest.raises(bsp.RequestError, match="not an operand"):
        bsp.from_packed(packed, "uint4", scales, zero_points=zeros)


def test_a_pickled_checkpoint_is_named():
    torch.save({"weight": torch.ones(2)}, "pytorch_model.bin")
    with pytest.raises(bsp.InvalidError, match="pickle of PyTorch's"):
        bsp.open_all("pytorch_model.bin")
