"""`d4r run` on videos in the current folder."""

from pathlib import Path
from unittest import mock

from clips import read_clip
from helpers import d4r_command, d4r_process

SAME = ("--fx", "(brightness :factor 1)")
EXACT = ("--codec", "ffv1")


def command(source, output, *options):
    return d4r_command("run", source, "-o", output, "--backend", "cpu", "--overwrite", *options)


def run(source, output, *options, says="", status=0):
    done = command(source, output, *options)
    assert done.returncode == status and says in done.stderr, done.stderr
    assert not list(Path().glob(".d4r*"))
    return read_clip(output)


def piped(content, *options, says="", status=0):
    process = d4r_process("run", "-", "--backend", "cpu", *options)
    output, errors = process.communicate(content)
    assert process.returncode == status and says in errors.decode(), errors
    return output


def pieces_left_by(*arguments):
    """Let a run fail when it joins its pieces, and return their files."""
    with mock.patch("d4r.pipelines.video.write_video", lambda *_: Path("no/where").touch()):
        assert command(*arguments).returncode == 1
    return sorted(Path().glob(".d4r-*/*/0*"))
