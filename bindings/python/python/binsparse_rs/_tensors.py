"""The many tensors of one file or checkpoint."""

import json
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any, TypedDict

from . import _core, _to_torch
from ._cuda import index_of, on_device
from ._device import DeviceTensor
from ._errors import InvalidError
from ._tensor import Opening, Tensor, from_array
from ._types import type_name


class Listing(TypedDict):
    """What `Tensors.describe` says of one tensor. `error` is why it cannot be read."""

    name: str
    shape: list[int]
    packing: str
    bytes: int
    error: str | None


def open_all(
    path: str | PathLike[str],
    *,
    raw: bool = False,
    repair: bool = False,
    follow_links: bool = False,
) -> "Tensors":
    """All the tensors of a file or of a checkpoint's folder, by name. Only headers are read.

    With `raw`, the parts of a packed layer are tensors of their own. The rest is as for `open`.
    """
    return _open_all(Opening.of(path, None, repair, follow_links, raw))


def _open_all(opening: Opening) -> "Tensors":
    handle = _core.open_all(opening.path, opening)
    return Tensors(handle, opening._replace(version=handle.file_version), {})


def _pick(opening: Opening, name: str) -> Tensor:
    return _open_all(opening)[name]


def _rebuild(opening: Opening, names: list[str], changed: dict[str, Tensor]) -> "Tensors":
    return (_open_all(opening) | changed).filter(*map(_escaped, names))


def _escaped(name: str) -> str:
    return "".join(f"[{letter}]" if letter in "*?[]" else letter for letter in name)


def host_tensor(x: object) -> Tensor:
    """Any array that `from_array` takes, as a tensor that is not on a device."""
    tensor = from_array(x)
    return tensor.to_host() if isinstance(tensor, DeviceTensor) else tensor


def host_tensors(arrays: Mapping[str, object]) -> dict[str, Tensor]:
    """The same for each of many. An error says which one it is about."""
    tensors = {}
    for name, x in arrays.items():
        try:
            tensors[name] = host_tensor(x)
        except Exception as error:
            error.add_note(f"for the tensor {name!r}")
            raise
    return tensors


class Tensors(Mapping[str, Tensor]):
    """A lazy mapping from `open_all`. A tensor that cannot be read raises when it is asked for.

    `tensors | {"name": x}` replaces or adds some, and keeps the file's metadata for `save`.
    """

    def __init__(
        self, handle: _core.ManyHandle, opening: Opening, changed: dict[str, Tensor]
    ) -> None:
        self._handle, self._opening, self._changed = handle, opening, changed
        self._names = dict.fromkeys(handle.names())

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._opening, list(self), self._changed)

    def __repr__(self) -> str:
        return f"<binsparse_rs.Tensors of {len(self)} from {self._opening.path!r}>"

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        if name in self._changed:
            return self._changed[name]
        try:
            handle = self._handle.get(str(name))
        except InvalidError as error:
            if name in self:
                raise
            raise KeyError(f"{name!r}: {error.diagnostics[0].help}") from None
        return Tensor(handle, (_pick, (self._opening, name)), ())

    def __or__(self, others: Mapping[str, object]) -> "Tensors":
        changed = host_tensors(others)
        handle = self._handle.with_tensors([(name, x._handle) for name, x in changed.items()])
        return Tensors(handle, self._opening, self._changed | changed)

    @property
    def metadata(self) -> dict[str, str]:
        """The file's keys. A value of GGUF's that is no string is JSON."""
        return dict(self._handle.metadata())

    def describe(self) -> list[Listing]:
        """The name, shape, packing and size of each tensor, as `binsparse inspect` lists them."""
        listings: list[Listing] = json.loads(self._handle.describe())
        return listings

    def filter(self, *globs: str) -> "Tensors":
        """Only the tensors whose whole name matches one of the globs."""
        handle = self._handle.filter(globs)
        names = set(handle.names())
        changed = {name: x for name, x in self._changed.items() if name in names}
        return Tensors(handle, self._opening, changed)

    def to_torch(self, device: object = "cpu", dtype: Any = None) -> dict[str, Any]:
        """Every tensor as a dense `torch.Tensor`, as `load_state_dict` takes them.

        `dtype` is the type of all floats and quantized tensors. Integers keep theirs.
        """

        floats = None if dtype is None else type_name(dtype)
        if _to_torch.is_cpu(device):
            handles = ((name, x._handle.for_torch(floats)) for name, x in self.items())
            return {name: _to_torch.to_torch(handle, device, False) for name, handle in handles}
        _to_torch.check_cuda(device)
        index = index_of(device)
        results = on_device(index, lambda: self._handle.to_torch(index, floats))
        return {name: DeviceTensor(x).to_torch() for name, x in zip(self, results, strict=True)}


def handle_of(handles: Iterable[tuple[str, _core.Handle]]) -> _core.ManyHandle:
    """Tensors that come from no one file."""
    return _core.ManyHandle().with_tensors(list(handles))
