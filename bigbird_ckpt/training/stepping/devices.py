"""Saying which devices a command uses, and which it cannot."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

import tensorflow as tf

_log = logging.getLogger(__name__)
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def report_devices(strategy: tf.distribute.Strategy | None = None) -> None:
    """Logs the devices of this process, and warns of an NVIDIA card that TensorFlow cannot see."""
    gpus = tf.config.get_visible_devices("GPU")
    used = strategy.extended.worker_devices if strategy else ["/GPU:0" if gpus else "/CPU:0"]
    specs = [tf.DeviceSpec.from_string(name) for name in used]
    names = ", ".join(f"{spec.device_type}:{spec.device_index}" for spec in specs)
    if specs[0].device_type == "GPU":
        details = tf.config.experimental.get_device_details(gpus[0])
        names += f" ({details.get('device_name', 'unnamed')})"
    _log.info("Running on %s.", names)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (is_hidden or tf.config.list_physical_devices("GPU")) and _has_nvidia_card():
        _log.warning(
            "This machine has an NVIDIA card that TensorFlow cannot see. Install this package with "
            "its gpu extra and check the driver with nvidia-smi, or set CUDA_VISIBLE_DEVICES=-1."
        )


def _has_nvidia_card() -> bool:
    """The bus shows a card that has no driver, and the driver's tool one that the system hides."""
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, device_class = (
                (device / name).read_text().strip() for name in ("vendor", "class")
            )
            if vendor == _NVIDIA and device_class.startswith(_DISPLAY_CLASS):
                return True
    return shutil.which("nvidia-smi") is not None
