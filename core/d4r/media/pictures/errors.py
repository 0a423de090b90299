"""Why a file could not be decoded. `reading` puts the file's name in front."""

from d4r.errors import Error


class DecodeError(Error):
    """A decoder could not read a file. The message is its own."""


class CutOffError(DecodeError):
    """No other decoder is asked, since it might make up what is missing."""


class TooLargeError(Error):
    """A file passes a limit, whichever decoder reads it."""
