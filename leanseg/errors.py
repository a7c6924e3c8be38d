"""The error for mistakes that a user can fix."""


class UserError(Exception):
    """The commands print the message, without a traceback, and exit with status 2.

    The message names the cause and the fix.
    """
