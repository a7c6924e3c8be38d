"""The error for mistakes that a user can fix."""


class UserError(Exception):
    """The commands print the message, without a traceback, and exit with status 2.

    The message names the cause and the fix.
    """


class Stopped(Exception):
    """The work ended early, through nobody's mistake. The message says how to go on."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
