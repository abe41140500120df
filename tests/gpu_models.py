"""Small models whose training steps are searched for work on the host, each with its batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.models.modernbert.backbone import ModernBert

WIDTH, VOCABULARY = 16, 300
# The first takes several tiles that overlap. The second has all its keys in one.
TILE, LENGTHS = 48, (71, 40)
TILED = {"granularity": "tiled", "tile_size": TILE}


def ids(length):
    numbers = np.random.default_rng(0).integers(1, VOCABULARY, (2, length), np.int32)
    numbers[1, length - 9 :] = 0
    return numbers


def vectors(length):
    return np.random.default_rng(0).normal(size=(2, length, WIDTH)).astype("float32")


def loss_of(outputs):
    return sum(tf.reduce_mean(tf.sin(tf.cast(y, tf.float32))) for y in tf.nest.flatten(outputs))


def step_of(model):
    def step(*inputs):
        with tf.GradientTape() as tape:
            outputs = model(inputs if len(inputs) > 1 else inputs[0], training=True)
            total = loss_of(outputs)
        return outputs, tape.gradient(total, model.trainable_weights)

    return step


class UsersBlock(keras.layers.Layer):
    """Attention under `visible(queries, keys, mask)`, which gets int32 positions."""

    def __init__(self, visible, **kwargs):
        super().__init__(**kwargs)
        self.visible, self.dropout = visible, bb.RecomputingDropout(0.1, seed=1)
        self.dense = [keras.layers.Dense(WIDTH) for _ in range(4)]

    def build(self, _):
        for layer in self.dense:
            layer.build((None, None, WIDTH))

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, allowed, training=None):
        queries, keys, values = (layer(x) for layer in self.dense[:3])
        places, scores = tf.range(tf.shape(x)[1]), tf.einsum("bqd,bkd->bqk", queries, keys)
        visible = self.visible(places[:, None], places[None, :], allowed)
        weights = tf.nn.softmax(tf.where(visible, scores, tf.cast(-3e4, scores.dtype)))
        attended = tf.einsum("bqk,bkd->bqd", self.dropout(weights, training=training), values)
        return x + self.dropout(self.dense[3](attended), training=training)


def in_a_window(queries, keys, allowed):
    near = (tf.abs(queries - keys) <= 20) | tf.equal(queries // 8 - keys // 8, 4)
    band = tf.linalg.band_part(tf.ones_like(queries + keys), -1, 5)
    return near & (band * tf.cast(allowed, tf.int32) > 0)


def users_block(visible=in_a_window, mask="int32", options=TILED):
    x, allowed = keras.Input([None, WIDTH]), keras.Input([None, None], dtype=mask)
    model = keras.Model((x, allowed), UsersBlock(visible, name="block")(x, allowed))
    if options:
        bb.enable_recomputation(model, "block", **options)

    def batch(length):
        pairs = np.random.default_rng(0).random((2, length, length)) < 0.9
        return vectors(length), pairs.astype(mask)

    return model, step_of(model), batch


def keras_attention(options=TILED):
    tokens = keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(VOCABULARY, WIDTH, mask_zero=True)(tokens)
    attention = keras.layers.MultiHeadAttention(2, 8, dropout=0.1, name="attention")
    model = keras.Model(tokens, attention(x, x, use_causal_mask=True))
    if options:
        bb.enable_recomputation(model, "attention", **options)
    return model, step_of(model), lambda length: (ids(length),)


def hub_decoder():
    decoder = pytest.importorskip("keras_hub").layers.TransformerDecoder(32, 2, 0.1, name="decoder")
    x, real = keras.Input([None, WIDTH]), keras.Input([None], dtype="int32")
    model = keras.Model((x, real), decoder(x, decoder_padding_mask=real))
    bb.enable_recomputation(model, "decoder", **TILED)
    return model, step_of(model), lambda length: (vectors(length), np.sign(ids(length)))


def hub_language_model(name, **own):
    models = pytest.importorskip("keras_hub").models
    own |= {"num_layers": 2, "num_query_heads": 2, "num_key_value_heads": 1, "dropout": 0.1}
    sizes = {"vocabulary_size": VOCABULARY, "hidden_dim": WIDTH, "intermediate_dim": 32}
    backbone = getattr(models, f"{name}Backbone")(**sizes, **own)
    model = getattr(models, f"{name}CausalLM")(backbone=backbone, preprocessor=None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # Keras' own loss scaling checks a sparse gradient with an op that a GPU lacks.
    model.compile(keras.optimizers.SGD(0.1), loss, jit_compile=False, auto_scale_loss=False)
    bb.enable_recomputation(model, **TILED)
    model.optimizer.build(model.trainable_weights)
    for metric_holder in (model._compile_metrics, model._compile_loss):
        metric_holder.build(ids(8), np.ones([2, 8, VOCABULARY], "float32"))

    def step(tokens, real):
        return model.train_step(({"token_ids": tokens, "padding_mask": real}, tokens))

    return model, step, lambda length: (ids(length), np.sign(ids(length)))


def backbone(kind, params):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.3}
    rates = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    model = kind(sizes | rates | params, dtype=keras.mixed_precision.global_policy())
    return model, step_of(model), lambda length: (ids(length),)


def modernbert(**policy):
    own = {"architecture": "modernbert", "local_attention": 16, "activation_dropout_prob": 0.1}
    return backbone(ModernBert, own | {"layer_pattern": "L"} | policy)


def bigbird(**policy):
    """Its attention is sparse only beyond 512 tokens."""
    own = {"block_size": 16, "max_encoder_length": 576, "max_position_embeddings": 576}
    model, step, batch = backbone(bb.BertModel, own | policy)
    return model, step, lambda length: batch(length + 505)


GEMMA = {"head_dim": 8, "use_sliding_window_attention": True, "sliding_window_size": 20}
# Each gives a model, its step, and a function from a length to the step's arguments.
MODELS = {
    "keras attention": keras_attention,
    "int32 mask": users_block,
    "bool mask": lambda: users_block(mask="bool"),
    "TransformerDecoder": hub_decoder,
    "Llama": lambda: hub_language_model("Llama"),
    "Gemma": lambda: hub_language_model("Gemma", attention_logit_soft_cap=5, **GEMMA),
    "ModernBERT": modernbert,
    "ModernBERT full": lambda: modernbert(recompute_granularity="full"),
    "ModernBERT tiled": lambda: modernbert(recompute_tile_size=TILE),
    "BigBird": bigbird,
    "BigBird full": lambda: bigbird(recompute_granularity="full"),
}


def traced(step, batch, is_open):
    """Returns the step as a concrete function, and the batches that take all its branches."""
    batches = [batch(length) for length in (LENGTHS if is_open else LENGTHS[:1])]
    specs = [
        tf.TensorSpec([None if is_open and n != WIDTH else n for n in x.shape], x.dtype)
        for x in batches[0]
    ]
    return tf.function(step, autograph=False).get_concrete_function(*specs), batches
