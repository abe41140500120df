"""Picks the `tf.distribute` strategy that a run's flags and `TF_CONFIG` ask for."""

import functools
import json
import logging
import os
from typing import Any

import tensorflow as tf

from bigbird_ckpt.config.run import DeviceSettings, TpuSettings

_log = logging.getLogger(__name__)


class MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """A `MultiWorkerMirroredStrategy` under which Keras 3 can `fit` and `evaluate` any model.

    Keras reduces whole batches, and scalars along an axis. TensorFlow's own class takes neither.

    Args:
        cluster_resolver, communication_options: As in TensorFlow's class. By default the workers
            are those of the environment variable `TF_CONFIG`.

    Raises:
        RuntimeError: If the program has already used TensorFlow's devices.

    Example:
        Make the strategy first in each worker, and build and compile the model in its scope::

            strategy = bigbird_ckpt.MultiWorkerStrategy()
            with strategy.scope():
                model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
                model.compile("adam", "mse")
            model.fit(dataset)
    """

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        reduce_one = super().reduce

        def reduced(x: Any) -> Any:
            is_scalar = tf.convert_to_tensor(self.experimental_local_results(x)[0]).shape.rank == 0
            return reduce_one(reduce_op, x, None if is_scalar else axis)

        return tf.nest.map_structure(reduced, value)


def choose_strategy(settings: DeviceSettings) -> tuple[tf.distribute.Strategy | None, int]:
    """Returns the strategy, or None for one device, and the number of this worker."""
    workers, worker = _cluster()
    if settings.use_tpu:
        for name, clashes in (
            ("TF_CONFIG", workers > 1),
            ("--num_cpu_devices", settings.num_cpu_devices),
        ):
            if clashes:
                raise ValueError(f"--use_tpu and {name} both choose the devices; give one of them.")
        return _tpu_strategy(settings), 0
    for flag in TpuSettings.declared().values():
        if getattr(settings, flag.name) != flag.default:
            raise ValueError(f"--{flag.name} has no effect without --use_tpu; leave it out.")
    if workers > 1:
        if (settings.num_cpu_devices or 1) > 1:
            raise ValueError(
                "MultiWorkerMirroredStrategy uses one CPU device in each worker; leave "
                "--num_cpu_devices out and start more workers."
            )
        return _multi_worker_strategy(settings.worker_timeout), worker
    if count := settings.num_cpu_devices:
        devices = _cpu_devices(count)
        # Without a strategy, TensorFlow would prefer a GPU.
        is_plain = count == 1 and not tf.config.get_visible_devices("GPU")
        cpu_ops = tf.distribute.ReductionToOneDevice()
        return None if is_plain else tf.distribute.MirroredStrategy(devices, cpu_ops), 0
    return _gpu_strategy() if len(tf.config.get_visible_devices("GPU")) > 1 else None, 0


@functools.cache  # two in a process would reuse each other's collective keys
def _gpu_strategy() -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy()


def _cpu_devices(count: int) -> list[str]:
    try:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * count,
        )
    except RuntimeError as error:
        if (have := len(tf.config.list_logical_devices("CPU"))) < count:
            raise ValueError(
                f"num_cpu_devices is {count}, but TensorFlow has already started with {have}; "
                "restart Python and train before anything else uses TensorFlow."
            ) from error
    return [device.name for device in tf.config.list_logical_devices("CPU")[:count]]


def _cluster() -> tuple[int, int]:
    """Returns the number of workers in `TF_CONFIG`, and this one's place. A chief comes first."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = config.get("cluster", {})
        if not jobs:
            return 1, 0
        if others := jobs.keys() - {"chief", "worker"}:
            raise ValueError(f"there is no use for {', '.join(sorted(others))} jobs")
        if not all(isinstance(addresses, list) for addresses in jobs.values()):
            raise ValueError("each job needs a list of addresses")
        tasks = [(job, i) for job in ("chief", "worker") for i in range(len(jobs.get(job, [])))]
        this_task = config["task"]["type"], int(config["task"]["index"])
        if this_task not in tasks:
            raise ValueError(f"the cluster has no {this_task[0]} {this_task[1]}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"TF_CONFIG is not valid ({type(error).__name__}: {error}); write it as in "
            '{"cluster": {"worker": ["a:1234", "b:1234"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return len(tasks), tasks.index(this_task)


@functools.cache  # a process can join a cluster only once
def _multi_worker_strategy(timeout: int) -> tf.distribute.Strategy:
    _log.info("Waiting for the other workers in TF_CONFIG.")
    options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=timeout)
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except (RuntimeError, tf.errors.OpError) as error:
        raise ValueError(
            f"Cannot join the workers in TF_CONFIG ({str(error).splitlines()[0]}). Check that all "
            "run, that the ports are free, and that nothing used TensorFlow before the trainer."
        ) from error


def _tpu_strategy(settings: DeviceSettings) -> tf.distribute.Strategy:
    if settings.tpu_name and settings.master:
        raise ValueError("--tpu_name and --master both name the TPU; give one of them.")
    if "iterations_per_loop" in settings.given_flags:
        _log.warning("--iterations_per_loop has no effect: each step is a call of its own.")
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            tpu=settings.tpu_name or settings.master or "local",
            zone=settings.tpu_zone,
            project=settings.gcp_project,
            job_name=settings.tpu_job_name or "worker",
        )
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        strategy = tf.distribute.TPUStrategy(resolver)
    except (RuntimeError, ValueError, ImportError, tf.errors.OpError) as error:
        raise ValueError(
            f"Cannot use the TPU ({error}); check --tpu_name, --tpu_zone and --gcp_project."
        ) from error
    cores = strategy.num_replicas_in_sync
    if "num_tpu_cores" in settings.given_flags and settings.num_tpu_cores != cores:
        raise ValueError(
            f"--num_tpu_cores is {settings.num_tpu_cores}, but the TPU has {cores}; leave it out."
        )
    return strategy
