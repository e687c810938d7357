"""The errors, under their C++ names. The extension module raises these."""


class Error(RuntimeError):
    """The base of everything that zerocore raises."""


class UsageError(Error):
    """A bad argument, a call at the wrong time, or ranks that disagree. The optimizer stays usable."""


class OutOfMemory(Error):
    """An allocation failed. The call had no effect, and may be tried again."""


class CommError(Error):
    """Another rank failed, left or did not arrive in time. The optimizer cannot go on."""


class DiskError(Error):
    """The file that state is offloaded to failed, on this rank or another. The optimizer cannot go on."""


class CheckpointError(Error):
    """A checkpoint could not be written or read, or does not fit the model."""


class TrainingStalled(Error):
    """Too many steps in a row were skipped, or a step left weights that are not finite. The optimizer stays usable."""

    cause: str
    """The likeliest reason: "weight_out_of_range", "bad_pass" or "scale_at_floor"."""


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
