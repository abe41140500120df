"""Compiles and runs, through JAX, one step that `benchmark_gpu_steps.py` wrote."""

import json
import lzma
import pathlib
import statistics
import time
from typing import Any

import jax
import jax.extend
import numpy as np


def drawn(argument: dict[str, Any]) -> np.ndarray:
    """Returns an argument's entries. A weight gets the same ones in every step of its model."""
    if "entries" in argument:
        return np.array(argument["entries"], argument["dtype"])
    normal = np.random.default_rng(argument["seed"]).standard_normal(argument["shape"], np.float32)
    return (argument["mean"] + argument["spread"] * normal).astype(argument["dtype"])


def read(path: pathlib.Path) -> dict[str, Any]:
    return json.loads(lzma.decompress(path.read_bytes()))


def compile_options() -> Any:
    jax.config.update("jax_enable_x64", True)
    return jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)


def plan_of(program: Any) -> dict[str, int]:
    """Returns the temporary bytes that XLA has `planned`, and the number of `open` loops.

    XLA does not know the length of those, so they wait for the host.
    """
    lines = program.hlo_modules()[0].to_string().splitlines()
    return {
        "planned": program.get_compiled_memory_stats().temp_size_in_bytes,
        "open": sum(" while(" in x and "known_trip_count" not in x for x in lines),
    }


class Step:
    """A compiled step. A process must have only one, because JAX cannot reset its peak of memory.

    Attributes:
        facts: The name of the `device`, and what `plan_of` returns.
    """

    def __init__(self, path: pathlib.Path) -> None:
        options, content, self._device = compile_options(), read(path), jax.devices()[0]
        client = self._device.client
        self._program = client.compile_and_load(content["program"], [self._device], options)
        self._arguments = [(drawn(x), "seed" in x) for x in content["arguments"]]
        self._gradient_count = content["gradients"]
        name = f"{self._device.device_kind}, with JAX {jax.__version__}"
        self.facts = {"device": name, **plan_of(self._program)}

    def measured(self, repeats: int) -> tuple[dict[str, Any], np.ndarray | None]:
        """Returns its figures and its gradients, joined. Without the memory it returns neither."""
        weights = [jax.device_put(x) if is_weight else None for x, is_weight in self._arguments]
        before, times = jax.block_until_ready(weights) and self._device.memory_stats(), []
        for _ in range(repeats + 1):
            # A step uses up the arguments that it changes, such as its seeds.
            pairs = zip(self._arguments, weights, strict=True)
            given = [jax.device_put(x) if weight is None else weight for (x, _), weight in pairs]
            results, given = None, jax.block_until_ready(given)
            start = time.perf_counter()
            try:
                results = jax.block_until_ready(self._program.execute(given))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    return {}, None
                raise
            times.append(time.perf_counter() - start)
        gradients, used = jax.device_get(results[: self._gradient_count]), None
        if before:
            used = self._device.memory_stats()["peak_bytes_in_use"] - before["bytes_in_use"]
            used -= sum(g.nbytes for g in gradients)
        figures = {"bytes": used, "seconds": statistics.median(times[1:])}
        return figures, np.concatenate([g.astype(np.float32).ravel() for g in gradients])
