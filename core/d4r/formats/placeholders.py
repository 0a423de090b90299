"""What a failed download or clone leaves under a model's name."""

import re
from pathlib import Path

from d4r.errors import InputError
from d4r.formats.archive import text_of

_AGAIN = "download the file itself, by the site's download or raw link"
_KINDS = {
    r"version https://(git-lfs|hawser)\.github\.com/": (
        "a Git LFS pointer, not the file that it stands for; run `git lfs pull`, or " + _AGAIN
    ),
    r"(\.\./|/|\.git/)*annex/objects/": "a git-annex pointer; run `git annex get`",
    r"<(!doctype\s+html|!--|(html|head|body|meta|title|script|div|h1)[\s>])": f"a web page (HTML); {_AGAIN}",
    r"<\?xml\s|<error>": f"a web page or a server's error message (XML); {_AGAIN}",
    r'\{\s*"(error|message|detail)"|(40[0-9]:? )?((entry |repository )?not found|forbidden|unauthorized)'
    r"|access to model |invalid username or password": f"a server's error message; {_AGAIN}",
}


def refuse_placeholder(path: Path, called: str = "it", *, may_be_empty: bool = False) -> None:
    with path.open("rb") as file:
        start = file.read(4096)
    if not (start or may_be_empty):
        raise InputError(f"{called} is empty; download or copy it again")
    text = text_of(start).lstrip()
    for pattern, what in _KINDS.items():
        if "\0" not in text and re.match(pattern, text, re.IGNORECASE):
            raise InputError(f"{called} is {what}")
