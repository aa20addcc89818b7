"""Errors that a user can act on. Each is one line that names the cause and the next step."""


class FuzzcrashError(Exception):
    """Bad usage or a bad file."""

    status = 2


class CannotRun(FuzzcrashError):
    """The target cannot run: no TensorFlow, or no such op, module or device."""

    status = 3


class CannotLoad(CannotRun):
    """A module or an op library failed to load into a TensorFlow that works."""

    def __init__(self, message: str, what: str = "", cause: str = "") -> None:
        super().__init__(message)
        self.what, self.cause = what, cause


class DoesNotFail(FuzzcrashError):
    """What was given to `minimize` or `import` runs without failing."""

    status = 1


class SandboxLost(Exception):
    """A fork server went away. Whatever it was running says nothing about TensorFlow."""


class OutOfTime(Exception):
    """Work has spent its budget, or has met a case that sleeps. What it did not get to run is unknown."""


class GpuLost(CannotRun):
    """A child cannot start on its GPU. Whatever it was to run says nothing about TensorFlow."""
