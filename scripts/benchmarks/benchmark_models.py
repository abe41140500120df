"""Recomputation on Keras models from elsewhere: same training, less memory, and at what cost.

Each model is fitted for 20 steps plainly, with `enable_recomputation`, and with
`tf.recompute_grad` around the regions of `granularity="full"`. Needs keras-hub. All weights are
random.
"""

import argparse
import contextlib
import json
import re
import sys
from typing import Any

import benchmark_case
import numpy as np
from benchmark_processes import answer

SCRIPT = "benchmark_models.py"
MODELS = (
    "EfficientNetB0",
    "KerasHub transformer",
    "Stacked LSTMs",
    "Transformer, no dropout",  # where tf.recompute_grad is correct
    "Transformer, no dropout, eager",
)
WAYS = ("plain", "ours", "tf.recompute_grad")
STEPS, ROUNDS = 20, 9
# At 1e-3 a new EfficientNet is chaotic: the last bit of its input moves its weights by 1e-2.
RATES = {"EfficientNetB0": 1e-5}


def build(name: str) -> tuple[Any, tuple[int, ...]]:
    """Returns a model and the shape of a batch."""
    import keras

    if name == "EfficientNetB0":
        shape = (8, 96, 96, 3)
        model = keras.applications.EfficientNetB0(weights=None, input_shape=shape[1:], classes=4)
        return model, shape
    if name == "Stacked LSTMs":
        shape = (32, 64, 128)
        stack = [keras.layers.LSTM(128, return_sequences=True, dropout=0.1) for _ in range(4)]
    else:
        import keras_hub

        shape = (1, 512, 128)
        rate, depth = (0.0, 6) if "no dropout" in name else (0.1, 12)
        stack = [keras_hub.layers.TransformerEncoder(512, 4, dropout=rate) for _ in range(depth)]
    head = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(4, "softmax")]
    return keras.Sequential([keras.Input(shape[1:]), *stack, *head]), shape


def regions(way: str) -> contextlib.AbstractContextManager[None]:
    """For that way, makes each of our regions a `tf.recompute_grad`."""
    import tensorflow as tf
    from budget_models import regions_made_by

    is_peer = way == "tf.recompute_grad"
    return regions_made_by(tf.recompute_grad) if is_peer else contextlib.nullcontext()


def prepare(name: str, way: str) -> tuple[Any, np.ndarray, np.ndarray, benchmark_case.Step]:
    """Returns a model, its data, and one forward and backward pass."""
    import keras
    import tensorflow as tf

    import bigbird_ckpt
    from bigbird_ckpt.recompute.runtime.memory import tensor_bytes

    keras.utils.set_random_seed(0)
    model, shape = build(name)
    if way != "plain":
        bigbird_ckpt.enable_recomputation(model, granularity="full" if "tf." in way else None)
    rng, size = np.random.default_rng(0), shape[0]
    x = rng.uniform(0, 255 if len(shape) == 4 else 1, (STEPS * size, *shape[1:])).astype("float32")
    y = rng.integers(0, 4, len(x))

    def gradients(x: tf.Tensor, y: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            loss = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
        return tape.gradient(loss, model.trainable_weights)

    run = gradients if name.endswith("eager") else tf.function(gradients)
    batch = tf.constant(x[:size]), tf.constant(y[:size])

    def step() -> tuple[Any, int]:
        with regions(way):
            return (grads := run(*batch)), tensor_bytes(grads)

    return model, x, y, step


def fit(name: str) -> dict[str, dict[str, float]]:
    """Compares the weights after training, then times the ways in turn, so that noise hits all."""
    import keras

    def flat(model: Any) -> np.ndarray:
        return np.concatenate([w.numpy().ravel() for w in model.trainable_weights])

    weights, steps = {}, {}
    for way in WAYS:
        model, x, y, steps[way] = prepare(name, way)
        start = flat(model)
        optimizer = keras.optimizers.SGD(RATES.get(name, 1e-3))
        options = {"jit_compile": False, "run_eagerly": name.endswith("eager")}
        model.compile(optimizer, "sparse_categorical_crossentropy", **options)
        with regions(way):
            model.fit(x, y, batch_size=len(x) // STEPS, shuffle=False, verbose=0)
        weights[way] = flat(model), np.concatenate([w.ravel() for w in model.get_weights()])
    rounds = [[benchmark_case.seconds(steps[way]) for way in WAYS] for _ in range(1 + ROUNDS)]
    moved = float(np.abs(weights["plain"][0] - start).max())
    return {
        way: {
            "seconds": float(seconds),
            "moved": moved,
            "gap": float(np.abs(weights[way][0] - weights["plain"][0]).max()),
            "state_gap": float(
                (
                    np.abs(weights[way][1] - weights["plain"][1])
                    / (1 + np.abs(weights["plain"][1]))
                ).max()
            ),
        }
        for way, seconds in zip(WAYS, np.median(rounds[1:], 0), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument(
        "--measure", nargs="+", choices=["fit", "memory"], default=["fit", "memory"]
    )
    options = parser.parse_args()
    print(
        "| Model | Way | Weights moved | Weights differ | With state | Step memory, MiB | Step, s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    styles = {"moved": ".1e", "gap": ".1e", "state_gap": ".1e", "step_mib": ".0f", "seconds": ".2f"}
    for name in (name for name in MODELS if re.search(options.only, name)):
        fitted = answer(SCRIPT, "fit", name=name) if "fit" in options.measure else {}
        for way in WAYS:
            row = fitted.get(way, {})
            if "memory" in options.measure:
                row |= answer(SCRIPT, "memory", name=name, way=way)
            cells = [format(row[key], style) if key in row else "" for key, style in styles.items()]
            print(f"| {' | '.join([name, way, *cells])} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["fit"]:
        print(json.dumps(fit(**json.loads(sys.argv[2]))))
    elif sys.argv[1:2] == ["memory"]:
        print(json.dumps(benchmark_case.measure_memory(prepare(**json.loads(sys.argv[2]))[3])))
    else:
        main()
