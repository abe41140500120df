"""What an error of TensorFlow's says about the device. Its class alone does not tell."""

import errno
import os
import re

import tensorflow as tf

# The classes in which a GPU's libraries report their failures. Others may quote a user's data.
_FROM_LIBRARIES = (tf.errors.InternalError, tf.errors.UnknownError, tf.errors.NotFoundError)
_NO_MEMORY = re.compile(
    "Dst tensor is not initialized"  # a copy to the device found no room there
    "|out[ _]of[ _]memory"  # as in CUDA_ERROR_OUT_OF_MEMORY
    "|_ALLOC(ATION)?_FAILED"  # the statuses of cuBLAS, cuDNN, cuSOLVER and cuSPARSE
    "|OOM when allocating|failed to allocate|unable to allocate output tensor",
    re.IGNORECASE,
)
# TensorFlow gives these the class of a lack of memory.
_OTHER_RESOURCES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
_NO_LIBDEVICE = re.compile("libdevice not found|libdevice is required|Can't find libdevice")


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether TensorFlow failed because the host or a device had too little memory."""
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return not any(os.strerror(code) in error.message for code in _OTHER_RESOURCES)
    return isinstance(error, _FROM_LIBRARIES) and bool(_NO_MEMORY.search(error.message))


def installation_problem(error: BaseException) -> str | None:
    """Returns the cause and the remedy if the error says that a part of CUDA is missing."""
    if not isinstance(error, _FROM_LIBRARIES):
        return None
    if _NO_LIBDEVICE.search(error.message):
        cause = "because it cannot find"
    elif "JIT compilation failed" in error.message:  # whose cause is only in TensorFlow's log
        cause = "most likely because it cannot find"
    else:
        return None
    return (
        f"TensorFlow cannot compile for the GPU, {cause} CUDA's file libdevice.10.bc. Install this "
        "package with its gpu extra, or set XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER, where FOLDER "
        "holds nvvm/libdevice."
    )
