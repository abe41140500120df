"""The `bigbird-ckpt` command. TensorFlow is imported only once the flags are accepted."""

import contextlib
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, TextIO

from bigbird_ckpt import __version__
from bigbird_ckpt.commands.table import COMMANDS, Command
from bigbird_ckpt.config import flag_parsing
from bigbird_ckpt.files.compilation_cache import is_from_cache, keep_compilations, run_again_without
from bigbird_ckpt.training import allocator


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns the exit status.

    Bad flags, data or files give one line on standard error, or a traceback if the environment
    variable `BIGBIRD_CKPT_DEBUG` is set.
    """
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help", "help"):
            print("Usage: bigbird-ckpt COMMAND [--help] [flags]\n       bigbird-ckpt --version")
            print("\nCommands:")
            for name, command in COMMANDS.items():
                print(f"  {name:<11}{command.summary}")
        elif name == "--version":
            print(f"bigbird-ckpt {__version__}")
        elif name not in COMMANDS:
            raise ValueError(f"There is no command {name!r}; use one of {', '.join(COMMANDS)}.")
        elif {"-h", "--help"} & set(rest):
            print(f"Usage: bigbird-ckpt {name} [flags]\n\n{COMMANDS[name].summary}")
            print(flag_parsing.describe(COMMANDS[name].groups))
        else:
            _run(COMMANDS[name], rest)
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted. Checkpoints that were saved are intact.", file=sys.stderr)
        return getattr(stop, "status", 130)
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("BIGBIRD_CKPT_DEBUG"):
            raise
        print("error:", *(str(error) or type(error).__name__).splitlines(), file=sys.stderr)
        return 1
    return 0


def _run(command: Command, arguments: Sequence[str]) -> None:
    params = command.params(arguments)
    cache = None
    if "tensorflow" not in sys.modules:
        cache = keep_compilations()
        allocator.declare_command()
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it reserves the whole GPU
    tf, output = import_tensorflow(), _NotingOutput(sys.stdout)
    from bigbird_ckpt.recompute.runtime import device_errors  # which imports TensorFlow

    try:
        with _messages_on_stderr(), contextlib.redirect_stdout(output):
            importlib.import_module(command.module).run(params)
    except tf.errors.OpError as error:
        if cache and is_from_cache(error.message, cache):
            problem = f"The compiled programs in {cache} may be damaged, or their disk is full"
            if output.is_used:
                raise OSError(f"{problem}; delete them, and run the command again.") from error
            print(f"{problem}. Starting again without them.", file=sys.stderr)
            run_again_without(cache)
        if device_errors.is_out_of_memory(error):
            raise MemoryError(f"Out of memory; {_memory_remedy(params)}.") from error
        if missing := device_errors.installation_problem(error):
            raise OSError(missing) from error
        raise


def _memory_remedy(params: dict[str, Any]) -> str:
    """Names only flags that the command takes."""
    if "use_gradient_checkpointing" in params:
        return (
            "give --use_gradient_checkpointing, or lower the batch sizes and raise "
            "--gradient_accumulation_steps"
        )
    if "eval_batch_size" in params:
        return "lower --eval_batch_size or --max_encoder_length"
    return "close other programs that use the device's memory"


class _NotingOutput:
    """A stream that notes whether it was written to. A second start would repeat those lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_used = stream, False

    def write(self, text: str) -> int:
        self.is_used = True
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _messages_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("bigbird_ckpt"), logging.StreamHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def import_tensorflow() -> ModuleType:
    """Imports TensorFlow without its start-up messages, unless `TF_CPP_MIN_LOG_LEVEL` is 0."""
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return _import_alone()
    # Some messages are written to the descriptor before that setting is read.
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            return _import_alone()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _import_alone() -> ModuleType:
    """Keras imports these packages if they are installed: 100 MiB that no command needs of it."""
    optional = ("IPython", "jax", "matplotlib", "pandas", "scipy", "sklearn")
    hidden: dict[str, Any] = {name: None for name in optional if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        importlib.import_module("keras")
        return importlib.import_module("tensorflow")
    finally:
        for name in hidden:
            del sys.modules[name]
