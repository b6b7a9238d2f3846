"""The one error that reaches users as a message instead of a traceback."""


class UserError(Exception):
    """Bad input or an unusable environment. The message is one line that names the cause."""
