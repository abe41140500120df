"""A command names the cause of an error of TensorFlow's, and blames its cache only with reason."""

import os
import sys
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow import errors

from bigbird_ckpt import cli
from bigbird_ckpt.commands.table import COMMANDS
from bigbird_ckpt.training.stepping.layout import Layout

NO_ROOM_FOR_COPY = (
    "Failed copying input tensor from /job:localhost/replica:0/task:0/device:CPU:0 to "
    "/job:localhost/replica:0/task:0/device:GPU:0 in order to run _EagerConst: "
    "Dst tensor is not initialized."
)
NO_LIBDEVICE = "libdevice not found at ./libdevice.10.bc"


@pytest.fixture
def program(tmp_path):
    """A file in the cache."""
    (file := tmp_path / "cache/program.pb").parent.mkdir()
    file.touch()
    return file


@pytest.fixture
def failing(monkeypatch, program, command):
    """Runs a command that raises an error, as in a process of its own. Returns what it printed."""

    def run(kind, message, name="classify"):
        module = mock.Mock(**{"run.side_effect": kind(None, None, message)})
        monkeypatch.setitem(sys.modules, COMMANDS[name].module, module)
        return command(name, status=1)

    monkeypatch.setattr(os, "environ", {"TF_XLA_FLAGS": ""})
    monkeypatch.setattr(os, "execve", mock.Mock(side_effect=OSError("started again")))
    monkeypatch.setattr(cli, "sys", mock.Mock(modules={}, stdout=sys.stdout, stderr=None))
    monkeypatch.setattr(cli, "import_tensorflow", lambda: tf)
    monkeypatch.setattr(cli, "keep_compilations", lambda: program.parent)
    monkeypatch.setattr(cli.allocator, "declare_command", lambda: None)
    return run


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.ResourceExhaustedError, "OOM when allocating tensor with shape[8,4096,4096]"),
        (errors.InternalError, NO_ROOM_FOR_COPY),
        (errors.InternalError, "Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY"),
        (errors.InternalError, "cudaSetDevice() on GPU:0 failed. Status: out of memory"),
        (errors.InternalError, "CUBLAS_STATUS_ALLOC_FAILED"),
        (errors.InternalError, "Failed to allocate scratch buffer for device 0"),
        (errors.UnknownError, "CUDNN_STATUS_ALLOC_FAILED"),
        (errors.UnknownError, "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        (
            errors.NotFoundError,
            "No algorithm worked! Out of memory while trying to allocate 9 bytes.",
        ),
    ],
)
def test_a_lack_of_memory_is_named(kind, message, failing, program):
    assert failing(kind, message).startswith("error: Out of memory; give --use_gradient_check")
    assert program.exists()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("predict", "lower --eval_batch_size"), ("embed", "lower --eval"), ("demo", "close other")],
)
def test_the_remedy_is_one_that_the_command_takes(name, remedy, failing):
    assert f"Out of memory; {remedy}" in failing(errors.InternalError, NO_ROOM_FOR_COPY, name)


@pytest.mark.parametrize(
    ("kind", "message", "is_sure"),
    [
        (errors.InternalError, NO_LIBDEVICE, True),
        (errors.UnknownError, "JIT compilation failed. [Op:Rsqrt]", False),
    ],
)
def test_a_missing_libdevice_is_named(kind, message, is_sure, failing, program):
    printed = failing(kind, message)
    assert "libdevice.10.bc" in printed and "--xla_gpu_cuda_data_dir" in printed
    assert ("most likely" not in printed) == is_sure and program.exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.InternalError, "Failed to launch CUDA kernel: CUDA_ERROR_ILLEGAL_ADDRESS"),
        (errors.DataLossError, "corrupted record at 12"),
        (errors.InvalidArgumentError, "assertion failed: [a text that says out of memory]"),
        (errors.ResourceExhaustedError, "/runs/events; No space left on device"),
    ],
)
def test_any_other_error_passes_through_and_deletes_nothing(kind, message, failing, program):
    with pytest.raises(kind) as raised:
        failing(kind, message)
    assert raised.value.message == message and program.exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.InvalidArgumentError, "Serialized cache key does not match."),
        (errors.InternalError, "Failed to parse serialized CpuAotCompilationResult."),
        (errors.NotFoundError, "Function add_fusion not found (type id: 1)"),
        (errors.DataLossError, "Can't parse {} as binary proto"),
        (errors.ResourceExhaustedError, "{}; No space left on device"),
    ],
)
def test_the_cache_is_emptied_for_its_own_errors(kind, message, failing, program):
    assert "Starting again without them" in failing(kind, message.format(program))
    assert not program.exists() and os.execve.called


def test_a_workers_own_error_is_not_blamed_on_another():
    layout = Layout()
    layout.workers = 2
    for message in (NO_ROOM_FOR_COPY, NO_LIBDEVICE):
        with pytest.raises(errors.InternalError), layout.watching_workers():
            raise errors.InternalError(None, None, message)
    with pytest.raises(ConnectionError, match="Another worker"), layout.watching_workers():
        raise errors.InternalError(None, None, "Collective ops is aborted by: Socket closed")
