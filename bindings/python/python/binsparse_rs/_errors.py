"""Diagnostics and exceptions."""

import json
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Diagnostic:
    """One broken rule of the specification. A warning is a dialect, which loads."""

    rule: str
    message: str
    severity: Literal["error", "warning"]
    key: str | None = None
    line: int | None = None
    column: int | None = None
    array: str | None = None
    position: int | None = None
    expected: str | None = None
    found: str | None = None
    help: str | None = None
    option: str | None = None
    """The keyword that would get past the fault."""


def parse_diagnostics(text: str) -> list[Diagnostic]:
    """The diagnostics in the core's JSON."""
    return [Diagnostic(**fields) for fields in json.loads(text)]


class Error(Exception):
    """The base of this module's exceptions. A path that cannot be used gives an `OSError`.

    `details` has the values that the message is about, such as `{"option": "format"}`.
    """

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details = details or {}


class InvalidError(Error, ValueError):
    """The input breaks rules of the format, or is damaged."""

    def __init__(self, message: str, diagnostics: str = "[]") -> None:
        super().__init__(message)
        self.diagnostics = parse_diagnostics(diagnostics)


class RequestError(Error, ValueError):
    """The input is valid, but what was asked of it cannot be done."""


class ChangedError(Error, OSError):
    """The file is no longer the one that the tensor was opened from."""


class DeviceError(Error, RuntimeError):
    """There is no usable GPU, it has no memory left, or it failed."""


class TooLargeError(Error, MemoryError):
    """The result does not fit in memory, on the disk or in its layout."""
