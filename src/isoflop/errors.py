"""The one exception for a user's mistake."""


class UserError(Exception):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits 2."""


def one_line(error: Exception) -> str:
    """Shorten a library's error to a clause that fits inside one of our messages."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
