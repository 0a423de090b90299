"""Models on the Hugging Face hub, as hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE."""

from contextlib import suppress
from pathlib import Path

from d4r.errors import InputError
from d4r.formats.archive import check_size

PREFIX = "hf://"
_COMPANIONS = {".param": [".bin"], ".bin": [".param"], ".onnx": [".onnx.data", ".onnx_data"]}
"""A file with the key's ending is fetched with these others, if they exist."""


def fetch(address: str) -> Path:
    """The file in the hub's own cache, which serves it without a network from then on."""
    import huggingface_hub
    from huggingface_hub import errors

    owner, _, rest = address.removeprefix(PREFIX).partition("/")
    repository, _, name = rest.partition("/")
    repository, _, revision = repository.partition("@")
    if not (owner and repository) or {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
        raise InputError(f"an address on the hub is {PREFIX}OWNER/REPO/FILE")
    repository, wanted = f"{owner}/{repository}", revision or None

    def download(name: str, revision: str | None) -> Path:
        size = None
        with suppress(Exception):  # The download says why, unless the cache has the file.
            url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
            size = huggingface_hub.get_hf_file_metadata(url).size
        check_size(size or 0)
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))

    try:
        path = download(name, wanted)
        for ending, others in _COMPANIONS.items():
            for other in others if name.endswith(ending) else ():
                with suppress(errors.EntryNotFoundError):  # The reader says what it lacks.
                    download(name.removesuffix(ending) + other, wanted)
        return path
    except errors.LocalEntryNotFoundError:
        raise InputError("the hub cannot be reached, and the file is not in its cache") from None
    except (errors.EntryNotFoundError, errors.RevisionNotFoundError):
        raise InputError("the repository has no such file or revision") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            "there is no such repository, or it is private; `hf auth login` gives access"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise InputError(f"the hub refused it ({str(error).strip().splitlines()[0]:.200})") from None
