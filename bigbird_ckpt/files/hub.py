"""A model's files: in a local folder, or in a repository on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
_LOCAL_FILE = re.compile(r"\.(npz|ckpt(-\d+)?|index|model|json|safetensors|bin|txt)$")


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
        """Returns None if there is no such file, or none that can be had now."""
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
        if (found := self.find(name)) is None:
            raise ValueError(f"{self} has no {name}; copy all of the model's files.")
        return found

    def _download(self, name: str) -> Path:
        import huggingface_hub  # late, so that --help does not wait for it
        from huggingface_hub import errors

        repository, _, revision = str(self.origin).partition("@")
        try:
            return Path(
                huggingface_hub.hf_hub_download(repository, name, revision=revision or None)
            )
        except errors.LocalEntryNotFoundError as error:
            raise _Missing(
                f"{self} is no local path, and its {name} cannot be fetched from the Hugging Face "
                "hub, which is out of reach or refuses it. Check the name and the connection, or "
                f"run `hf download {repository} --local-dir FOLDER` elsewhere and give that folder."
            ) from error
        except errors.EntryNotFoundError as error:
            raise _Missing(f"{self} has no {name} on the Hugging Face hub.") from error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ValueError(
                f"{self} is no local path, and the Hugging Face hub does not offer it "
                f"({type(error).__name__}). Check the name; for a private or gated model, first "
                "run `hf auth login`."
            ) from error


class _Missing(ValueError):
    """The file is not in the repository, or not in the cache while the hub is out of reach."""


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}); copy or download it again.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds no JSON object; copy or download it again.")
    return content
