"""Models on the Hugging Face hub, as hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from d4r.errors import InputError, first_line
from d4r.formats.archive import check_size
from d4r.formats.companions import companions, is_plain

PREFIX = "hf://"
_ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]*))?/(.+)")


def fetch(address: str) -> Path:
    """The file in the hub's own cache, which serves it without a network from then on."""
    import huggingface_hub
    from huggingface_hub import errors

    found = _ADDRESS.fullmatch(address.removeprefix(PREFIX))
    if not (found and is_plain(found[3])):
        raise InputError(f"an address on the hub is {PREFIX}OWNER/REPO/FILE")
    repository, revision, name = found[1], unquote(found[2] or "") or None, PurePosixPath(found[3])

    def download(name: PurePosixPath) -> Path:
        size = None
        with suppress(Exception):  # The download says why, unless the cache has the file.
            url = huggingface_hub.hf_hub_url(repository, str(name), revision=revision)
            size = huggingface_hub.get_hf_file_metadata(url).size
        check_size(size or 0)
        return Path(huggingface_hub.hf_hub_download(repository, str(name), revision=revision))

    with _explained(repository):
        path = download(name)
        for other in companions(path):
            with suppress(errors.EntryNotFoundError):  # The reader says what it lacks.
                download(name.parent / other)
    return path


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except errors.LocalEntryNotFoundError:
        raise InputError("the hub cannot be reached, and the file is not in its cache") from None
    except (errors.EntryNotFoundError, errors.RevisionNotFoundError):
        raise InputError("the repository has no such file or revision") from None
    except errors.GatedRepoError:
        raise InputError(
            f"the repository is gated; ask for access at https://huggingface.co/{repository}, "
            "and then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            "there is no such repository, or it is private; `hf auth login` gives access"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise InputError(f"the hub refused it ({first_line(error)})") from None
    except Exception as error:  # Each of the client's transports has errors of its own.
        if (
            isinstance(error, OSError)
            and error.errno
            and not isinstance(error, ConnectionError | TimeoutError)
        ):
            raise InputError(
                f"the hub's cache cannot be written ({error.strerror}); HF_HOME moves it"
            ) from None
        raise InputError(f"the download broke off ({first_line(error)}); try again") from None
