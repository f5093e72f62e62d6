"""The errors that tripet raises on purpose. Each message is one line that names the cause."""

BAD_INPUT = 2
"""The exit code of a command that was given something it cannot use."""


class InputError(ValueError):
    """Something the user supplied cannot be used: a structure, a model, an option."""


class ModelError(InputError):
    """A model cannot be found, read or run."""


class MissingOutputError(ModelError, NotImplementedError):
    """The model has no such head, uncertainty or ensemble."""


class KernelError(ModelError):
    """The kernels give wrong results for this model on this card."""


class StructureError(InputError):
    """One structure cannot be computed. `index` is its place in the list that was passed."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason, index)
        self.reason, self.index = reason, index

    def __str__(self) -> str:
        return self.reason if self.index is None else f"structure {self.index}: {self.reason}"


class OutOfMemoryError(MemoryError):
    """A structure does not fit the device, or the memory budget."""
