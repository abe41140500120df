"""A model's files: in a local folder, or in a repository on the Hugging Face hub."""

import contextlib
import functools
import hashlib
import json
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

from bigbird_ckpt.files.writing import write_json
from bigbird_ckpt.recompute.runtime.cache_folder import cache_folder

_LISTING_VERSION = 1
_LISTING_SECONDS = 30
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
_LOCAL_FILE = re.compile(r"\.(npz|ckpt(-\d+)?|index|model|json|safetensors|bin|txt|keras)$")


def is_hub_name(name: object) -> bool:
    """Tells `owner/model` or `owner/model@revision` from a path, even from a mistyped one."""
    if not isinstance(name, str) or not _NAME.fullmatch(name) or _LOCAL_FILE.search(name):
        return False
    return not (Path(name.partition("/")[0]).exists() or Path(f"{name}.index").exists())


class ModelFiles:
    """Finds files by name. Those of a repository are downloaded once, into the hub's own cache."""

    def __init__(self, origin: str | Path) -> None:
        """`origin` is a folder as a `Path`, or a repository's name as a string."""
        self.origin = origin

    def __str__(self) -> str:
        return str(self.origin)

    def find(self, name: str) -> Path | None:
        """Returns a file's path, or None if the model is known to have no such file.

        Raises:
            ValueError: If the file cannot be fetched, and the model has it or may have it.
        """
        if isinstance(self.origin, Path):
            return self.origin / name if (self.origin / name).is_file() else None
        try:
            return self._download(name)
        except _Missing:
            return None

    def get(self, name: str) -> Path:
        """Raises `ValueError`, with the cause, if the file cannot be had."""
        if not isinstance(self.origin, Path):
            return self._download(name)
        if (located := self.find(name)) is None:
            raise ValueError(f"{self} has no {name}; copy all of the model's files.")
        return located

    def _download(self, name: str) -> Path:
        import huggingface_hub  # late, so that --help does not wait for it
        from huggingface_hub import errors

        repository, _, revision = str(self.origin).partition("@")
        try:
            return Path(
                huggingface_hub.hf_hub_download(repository, name, revision=revision or None)
            )
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and not self._lacks(name):
                raise ValueError(
                    f"{self} is no local path, and its {name} cannot be fetched from the Hugging "
                    "Face hub, which is out of reach or refuses it. Check the name and the "
                    f"connection, or run `hf download {repository} --local-dir FOLDER` elsewhere "
                    "and give that folder."
                ) from error
            raise _Missing(f"{self} has no {name} on the Hugging Face hub.") from error
        except Exception as error:  # whose class may be one of the hub's HTTP library
            status = getattr(getattr(error, "response", None), "status_code", None) or 0
            is_refused = isinstance(error, errors.HfHubHTTPError | errors.HFValidationError)
            if is_refused and status < HTTPStatus.TOO_MANY_REQUESTS:
                raise ValueError(
                    f"{self} is no local path, and the Hugging Face hub does not offer it "
                    f"({type(error).__name__}). Check the name; for a private or gated model, "
                    "first run `hf auth login`."
                ) from error
            raise ValueError(
                f"The download of {name} from {self} broke off ({type(error).__name__}: {error}). "
                "Check the connection and the free space on the disk, and try again."
            ) from error

    def _lacks(self, name: str) -> bool:
        """Tells whether the hub says, or said when it was last reached, that a file is absent."""
        import huggingface_hub

        repository, _, revision = str(self.origin).partition("@")
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None)
        is_noted_absent = cached is not None and not isinstance(cached, str)
        return is_noted_absent or (self._listing is not None and name not in self._listing)

    @functools.cached_property
    def _listing(self) -> list[str] | None:
        """The names of the repository's files, if known. They are kept for use without a network.

        The hub's own cache notes absent files too, but not those that a mirror was asked for.
        """
        import huggingface_hub

        repository, _, revision = str(self.origin).partition("@")
        key = hashlib.sha256(str(self.origin).encode()).hexdigest()[:32]
        kept = cache_folder() / "hub" / f"{key}.json"
        with contextlib.suppress(Exception):  # whose class depends on the hub's HTTP library
            info = huggingface_hub.model_info(
                repository, revision=revision or None, timeout=_LISTING_SECONDS
            )
            if names := [file.rfilename for file in info.siblings or ()]:
                with contextlib.suppress(OSError):
                    write_json(kept, {"format_version": _LISTING_VERSION, "files": names})
                return names
        with contextlib.suppress(OSError, ValueError):
            return read_json(kept).get("files")
        with contextlib.suppress(Exception):  # `hf download` keeps a listing in newer releases
            tree = huggingface_hub.get_cached_repo_tree(repository, revision=revision or None)
            return [file.path for file in tree]
        return None


class _Missing(ValueError):
    """The repository has no such file."""


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}); copy or download it again.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object; copy or download it again.")
    return content


def read_optional_json(files: ModelFiles, *names: str) -> dict[str, Any]:
    """Returns the object in the first of these files that the model has, or an empty one."""
    path = next(filter(None, map(files.find, names)), None)
    return read_json(path) if path else {}
