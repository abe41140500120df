"""Writes the steps that we trace for a GPU as StableHLO, for `benchmark_gpu.py` to run.

It needs TensorFlow and KerasHub, but no GPU. A step is one forward and backward pass. Weights are
its arguments, and only their mean and spread are stored, so the folder is small enough to carry.
"""

import argparse
import functools
import json
import lzma
import math
import os
import pathlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import long_models
import numpy as np
import tensorflow as tf
from gpu_models import FORMAT_VERSION, INDEX, LORA_RANK, MODELS, NETWORKS, TINY, Sizes, input_shape

import bigbird_ckpt
from bigbird_ckpt.models.modernbert.backbone import ModernBert
from bigbird_ckpt.recompute.layers.steps import gradients_of_step

Policy = bigbird_ckpt.RecomputePolicy
Step = Callable[[tf.Tensor], list[tf.Tensor]]
Built = tuple[keras.layers.Layer, Step]
LEAST_SPREAD = 0.02  # for weights that start as constants. LoRA's zeros would hide gradients.


def encoder_step(kind: Any, sizes: Sizes, policy: Policy, **own: Any) -> Built:
    params = {
        "vocab_size": sizes["vocabulary"],
        "hidden_size": sizes["width"],
        "intermediate_size": sizes["inner"],
        "num_attention_heads": sizes["heads"],
        "num_hidden_layers": sizes["layers"],
        "max_encoder_length": sizes["length"],
        "max_position_embeddings": sizes["length"],
        "attention_probs_dropout_prob": 0.0,
    }
    model = kind(params | policy.to_params() | own, dtype=sizes["precision"])

    def step(ids: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            sequence, _ = model(ids, training=True)
            probe = tf.cos(tf.range(sizes["width"], dtype=tf.float32))
            scores = tf.linalg.matvec(sequence, tf.cast(probe, sequence.dtype))
            loss = tf.reduce_mean(tf.square(tf.cast(scores, tf.float32)))
        return tape.gradient(loss, model.trainable_weights)

    return model, step


def bigbird_step(sizes: Sizes, policy: Policy) -> Built:
    own = {"block_size": sizes["block"]}
    return encoder_step(bigbird_ckpt.BertModel, sizes, policy, **own)


def modernbert_step(sizes: Sizes, policy: Policy) -> Built:
    own = {"local_attention": sizes["window"]}
    return encoder_step(ModernBert, sizes, policy, hidden_dropout_prob=0.0, **own)


def smollm2_step(sizes: Sizes, policy: Policy) -> Built:
    """It is Keras' own `train_step`, up to where that hands the gradients to the optimizer."""
    import keras_hub

    backbone = keras_hub.models.Llama3Backbone(
        vocabulary_size=sizes["vocabulary"],
        num_layers=sizes["layers"],
        num_query_heads=sizes["heads"],
        num_key_value_heads=sizes["key_heads"],
        hidden_dim=sizes["width"],
        intermediate_dim=sizes["inner"],
        tie_word_embeddings=True,
        dtype=sizes["precision"],
    )
    backbone.enable_lora(LORA_RANK)
    model = keras_hub.models.Llama3CausalLM(backbone, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(), loss, weighted_metrics=None)
    if policy.is_on:
        bigbird_ckpt.enable_recomputation(model, policy=policy)

    def step(ids: tf.Tensor) -> list[tf.Tensor]:
        inputs = {"token_ids": ids, "padding_mask": tf.cast(ids > 0, tf.int32)}
        pairs = gradients_of_step(model.train_step, (inputs, tf.roll(ids, -1, 1)))
        return [gradient for _, gradient in pairs]

    return model, step


def network_step(name: str, sizes: Sizes, policy: Policy) -> Built:
    """Its input is computed from one id, so that the folder stays small."""
    shape = input_shape(name, sizes)
    model = getattr(long_models, name)(shape, sizes["width"], sizes["precision"])
    layer = bigbird_ckpt.Tiled(model, policy.tile_size) if policy.tile_size else model
    if policy.is_on and layer is model:
        bigbird_ckpt.enable_recomputation(model, policy=policy)

    def step(ids: tf.Tensor) -> list[tf.Tensor]:
        x = tf.reshape(tf.range(math.prod(shape), dtype=tf.float32), shape)
        x = tf.sin(x + tf.cast(ids[0, 0], tf.float32))
        with keras.StatelessScope(), tf.GradientTape() as tape:  # JAX would donate what changes.
            loss = tf.reduce_mean(tf.square(tf.cast(layer(x, training=True), tf.float32)))
        return tape.gradient(loss, model.trainable_weights)

    return model, step


STEPS = {"bigbird": bigbird_step, "modernbert": modernbert_step, "smollm2": smollm2_step}
STEPS |= {name: functools.partial(network_step, name) for name in NETWORKS}


def described(value: np.ndarray, weight: int | None = None) -> dict[str, Any]:
    """Describes an argument by its entries, or a weight by a distribution and a seed for it."""
    known = {"shape": value.shape, "dtype": value.dtype.name}
    if weight is None:
        return known | {"entries": value.tolist()}
    value = value.astype("float32")
    spread = float(value.std()) or LEAST_SPREAD
    return known | {"seed": weight, "mean": float(value.mean()), "spread": spread}


def written(path: pathlib.Path, built: Built, sizes: Sizes) -> None:
    """Writes the step that the layers trace when they see a GPU, with what it takes and gives."""
    model, step = built
    ids = np.random.default_rng(0).integers(
        3, sizes.get("vocabulary", 100), (sizes["batch"], sizes["length"]), np.int32
    )

    @tf.function(jit_compile=True, autograph=False)
    def gradients(ids: tf.Tensor) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(g) for g in step(ids) if g is not None]

    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    with mock.patch.object(tf.config, "get_visible_devices", return_value=[gpu]):
        traced = gradients.get_concrete_function(tf.constant(ids))
        text = gradients.experimental_get_compiler_ir(tf.constant(ids))("stablehlo")
    variables = {id(variable.handle): variable for variable in traced.variables}
    weights = {id(w.value.handle): n for n, w in enumerate(model.weights) if "float" in w.dtype}
    captured = [
        described(np.asarray(variables.get(id(x), x)), weights.get(id(x)))
        for x in traced.captured_inputs
    ]
    content = {
        "program": text.replace("mhlo.copy", "stablehlo.convert"),  # JAX has no MHLO
        "arguments": [described(ids), *captured],
        "gradients": len(traced.structured_outputs),
    }
    path.write_bytes(lzma.compress(json.dumps(content).encode(), preset=1))


def ways(name: str, sizes: Sizes) -> dict[str, Policy]:
    """Lists the policies by name, the plainest first."""
    found = {"plain": Policy(), "full": Policy("full"), "tiled": Policy("tiled")}
    found |= {f"tiled-{size}": Policy("tiled", size) for size in sizes["tile_sizes"]}
    if name not in NETWORKS:
        group = max(math.isqrt(sizes["layers"]), 2)
        found["tiled-groups"] = Policy("tiled", method="uniform", num_layers=group)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--tiny", action="store_true", help="use sizes that a CPU runs at once")
    parser.add_argument(
        "--sizes", type=json.loads, default={}, help="""other sizes, as in '{"batch": 2}'"""
    )
    options = parser.parse_args()
    # TensorFlow would write each layer's mask out as a constant, which takes gigabytes.
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_disable_constant_folding=true"
    options.folder.mkdir(parents=True, exist_ok=True)
    index = {}
    for name in options.models:
        tiny = TINY | ({"length": 16, "width": 2, "tile_sizes": [4]} if name == "unet" else {})
        sizes, files = (tiny if options.tiny else MODELS[name]) | options.sizes, {}
        for way, policy in ways(name, sizes).items():
            keras.utils.set_random_seed(0)
            path = options.folder / f"{name}-{way}.json.xz"
            written(path, STEPS[name](sizes, policy), sizes)
            files[way] = path.name
            print(f"{path}: {path.stat().st_size / 1000:,.0f} kB", flush=True)
        index[name] = {"sizes": sizes, "steps": files}
    (options.folder / INDEX).write_text(json.dumps({"version": FORMAT_VERSION, "models": index}))


if __name__ == "__main__":
    main()
