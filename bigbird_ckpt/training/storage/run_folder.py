"""Guards a run's folder: one process at a time, a save before it stops, and no file lost."""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from bigbird_ckpt.files.writing import write_atomically
from bigbird_ckpt.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_LOCK = ".lock"
_MARKS_OF_A_RUN = (b'"format_version": ', b'"config_version": ')


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Refuses a folder that another run has. The system lifts the lock however a process ends."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"output_dir {str(folder)!r} is not a folder; choose another.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise ValueError(
            f"Another run is using {folder}; wait for it to end, or choose another --output_dir."
        ) from error
    except OSError as error:
        raise OSError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):  # a run that was refused leaves no folder behind
            if made and set(os.listdir(folder)) <= {_LOCK}:
                (folder / _LOCK).unlink(missing_ok=True)
                for path in made:
                    path.rmdir()


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuses to go on if a JSON file that the run will write exists, and no run wrote it."""
    for path in (folder / name for name in names):
        content = path.read_bytes() if path.exists() else b""
        if content.strip() and not any(mark in content for mark in _MARKS_OF_A_RUN):
            raise _in_the_way(path)


def check_vocabulary(folder: Path, vocabulary: Vocabulary) -> None:
    """Refuses to start a run beside another vocabulary that has the name of the run's own."""
    path = folder / vocabulary.file_name
    if not path.exists():
        return
    with contextlib.suppress(ValueError):
        if Vocabulary(path.read_bytes()).for_export() == vocabulary.for_export():
            return
    raise _in_the_way(path)


def keep_vocabulary(folder: Path, vocabulary: Vocabulary) -> None:
    """Writes the vocabulary into the run's folder, unless a file of its name is there."""
    if not (path := folder / vocabulary.file_name).exists():
        with write_atomically(path) as file:
            file.write(vocabulary.serialized)


def _in_the_way(path: Path) -> ValueError:
    return ValueError(
        f"The run would replace {path}, which is not its own; move that file away, or choose "
        "another --output_dir."
    )


class Stopped(KeyboardInterrupt):
    """Training stopped at a signal, after saving."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(
            f"Stopped by {signal.Signals(number).name} after saving step {step}. The same command "
            "resumes from there."
        )
        self.status = 128 + number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Notes the first Ctrl-C or SIGTERM in the yielded list. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if not received:
            _log.warning("\nSaving after this step. Ctrl-C again stops without saving.")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
            if (before := signal.getsignal(number)) is not signal.SIG_IGN:
                signal.signal(number, note)
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield received
