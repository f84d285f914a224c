"""Starting CUDA devices, and sharing their memory with PyTorch."""

import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from . import _core
from ._errors import DeviceError, RequestError

T = TypeVar("T")
DLPACK_CUDA = 2

_started: set[int] = set()


def index_of(device: object) -> int:
    """The index in `"cuda:1"`, in a `torch.device` or in an integer."""
    named = re.fullmatch(r"cuda|gpu|(?:cuda:)?([0-9]{1,4})", str(device))
    if not named:
        raise RequestError(f'{device!r} is not a CUDA device, such as "cuda" or "cuda:1"')
    if named[1]:
        return int(named[1])
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def on_host(indices: Any) -> Any:
    """Indices as they are, or a copy of them if they are on a CUDA device."""
    if getattr(indices, "is_cuda", False):
        return indices.cpu().numpy()
    where = getattr(indices, "__dlpack_device__", None)
    if where and where()[0] == DLPACK_CUDA:
        from ._tensor import from_array

        return from_array(indices).to_numpy()
    return indices


def on_device(index: int, work: Callable[[], T]) -> T:
    """Does `work` on a started device. If memory is short, PyTorch frees its spare first."""
    if index not in _started:
        _start(index)
        _started.add(index)
    try:
        return work()
    except DeviceError as error:
        torch = sys.modules.get("torch")
        if error.details.get("cause") != "memory" or not (torch and torch.cuda.is_initialized()):
            raise
    torch.cuda.empty_cache()
    return work()


def _start(index: int) -> None:
    try:
        return _core.start_cuda(index)
    except DeviceError as error:
        if error.details.get("cause") != "nvrtc":
            raise
    # Packages install NVRTC off the library path. Once it is loaded, the core finds it by name.
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        load_nvidia_dynamic_lib("nvrtc")
    except DynamicLibNotFoundError:
        why = 'CUDA\'s kernels need NVRTC; run `pip install "binsparse-rs[cuda]"`'
        raise DeviceError(why, {"cause": "nvrtc"}) from None
    return _core.start_cuda(index)


def empty_cache() -> None:
    """Gives the driver the device memory that no tensor holds, as PyTorch's function does."""
    for index in list(_started):
        _core.empty_cache(index)
