"""The errors that only a service can meet."""

from shunter.serving import ShunterError


class NotFoundError(ShunterError):
    code = "not_found"


class VersionError(ShunterError):
    """A request whose If-Match or If-None-Match does not hold."""

    code = "version"


class InUseError(ShunterError):
    """A resident tensor or a pipeline that a stored pipeline needs."""

    code = "in_use"


class NotAcceptableError(ShunterError):
    code = "not_acceptable"


class BusyError(ShunterError):
    """The service cannot take the request now, but may soon."""

    code = "busy"


class TimeLimitError(ShunterError):
    code = "timeout"


class DiskError(ShunterError):
    """A write that the disk did not take."""

    code = "disk"


class DiskFullError(DiskError):
    code = "disk_full"


class NotLoadedError(ShunterError):
    """A tensor or pipeline that is stored, but cannot be served."""

    code = "not_loaded"


class MisfitError(NotLoadedError):
    """A stored pipeline that its resident tensors or inner pipelines no longer fit."""

    code = "misfit"


class DamagedError(NotLoadedError):
    """A file of the store that is not as it was written."""


class ClientGoneError(ShunterError):
    """Ends work whose answer nobody would read."""

    code = "client_gone"
