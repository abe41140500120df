"""A backbone of ordinary layers, whose blocks differ, serves wherever BigBird does."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.config.architecture_table import ARCHITECTURES
from bigbird_ckpt.config.fields import setting
from bigbird_ckpt.config.model import SHAPES_WEIGHTS, ModelConfig
from bigbird_ckpt.layers.base import Dense, LayerNorm, ScopedLayer
from bigbird_ckpt.layers.lora import adapted_layers, merge_lora
from bigbird_ckpt.models.architecture import Architecture
from bigbird_ckpt.models.backbone import Backbone, backbone_of
from bigbird_ckpt.models.family import CLASSIFIER, NO_HEAD, Family, module_names
from bigbird_ckpt.pretrained.archive import archive_of_run
from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.task import task_class


class MixerConfig(ModelConfig):
    gate_size: int = setting(4, "Width of the gated blocks.", **SHAPES_WEIGHTS, low=1)


class Words(ScopedLayer):
    def __init__(self, config):
        super().__init__("words")
        with self.own_scope():
            shape = config.vocab_size, config.hidden_size
            self.word_embeddings = self.add_weight(shape, "normal", name="table")

    def call(self, ids):
        return keras.ops.take(self.word_embeddings, ids, axis=0)


class Attending(ScopedLayer):
    def __init__(self, config, name):
        super().__init__(name)
        with self.own_scope():
            self.asks = Dense(config.hidden_size, config.hidden_size, 0.3, name="asks")
            self.norm = LayerNorm(config.hidden_size, 1e-5, name="LayerNorm")

    def call(self, x, real, training=None):
        scores = tf.matmul(self.asks(x), x, transpose_b=True)
        return self.norm(x + tf.nn.softmax(tf.where(real[:, None], scores, -1e4)) @ x)


class Gated(keras.layers.Layer):
    def __init__(self, config, name):
        super().__init__(name=name)
        self.up = keras.layers.Dense(2 * config.gate_size, name="up")
        self.down = keras.layers.Dense(config.hidden_size, name="down")
        self.dropout = bb.RecomputingDropout(config.hidden_dropout_prob)
        self.build((None, None, config.hidden_size))

    def build(self, shape):
        self.up.build(shape)
        self.down.build((*shape[:-1], self.up.units // 2))

    def call(self, x, real, training=None):
        values, gates = tf.split(self.up(x), 2, -1)
        return x + self.dropout(self.down(values * tf.sigmoid(gates)), training=training)


class Mixer(Backbone):
    config_class = MixerConfig

    def __init__(self, params, name=None, **kwargs):
        super().__init__(params, name, **kwargs)
        config = self.config
        with self.own_scope(config.scope):
            self.words = Words(config)
            self.stack = [
                (Gated if index % 2 else Attending)(config, f"block_{index}")
                for index in range(config.num_hidden_layers)
            ]
        self.add_adapters()

    def embedding_layer(self):
        return self.words

    def blocks(self):
        return [list(self.stack)]

    def lora_targets(self, block):
        if isinstance(block, Gated):
            return {"expand": [block.up], "contract": [block.down]}
        return {"query": [block.asks]}

    def call(self, input_ids, token_type_ids=None, training=None):
        real = input_ids != self.config.pad_id
        x = self.policy.apply(self.stack, self.words(input_ids), real, training=training)
        return x, x[:, 0]


class MixerFamily(Family):
    architecture = model_type = "mixer"
    class_name, prefix, implied = "Mixer", "mixer.", {"type_vocab_size": 0}
    word_table = "words/table"
    keys = {
        name: (name, None)
        for name in (
            *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
            *("hidden_act", "gate_size", "max_position_embeddings"),
        )
    }

    def body_names(self, config):
        paths = [
            f"block_{index}/{name}"
            for index in range(config.num_hidden_layers)
            for name in (("up", "down") if index % 2 else ("asks", "LayerNorm"))
        ]
        names = module_names({x: x.replace("/", ".") for x in paths})
        return {self.word_table: "words.weight"} | names

    def head_names(self, config):
        return {CLASSIFIER: module_names({"classifier": "classifier"})}

    def takes(self, config, head):
        return head in (NO_HEAD, CLASSIFIER)


ARCHITECTURE = Architecture(Mixer, families=[MixerFamily()])

FIXTURE = Path(__file__).parents[1] / "fixtures/formats/1"
PARAMS = {"architecture": "mixer", "gate_size": 6, "hidden_size": 8, "num_attention_heads": 1}
PARAMS |= {"num_hidden_layers": 2, "max_encoder_length": 8, "jit_compile": False}
TRAINING = {"data_dir": FIXTURE, "vocab_model_file": FIXTURE / "run/vocab.model"}
TRAINING |= {"train_batch_size": 2, "optimizer": "SGD", "learning_rate": 0.1}
TRAINING |= {"num_train_steps": 4, "num_warmup_steps": 0, "save_checkpoints_steps": 2}
TEXTS = ["the ox", "the cat the cat"]


@pytest.fixture(autouse=True, scope="module")
def _one_line_in_the_registry():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ARCHITECTURES, "mixer", __name__)
        yield


def train(folder, task="classifier", **flags):
    trainer.run(task_class(task), PARAMS | TRAINING | flags | {"output_dir": folder})
    return folder


def on_strings(model_class=bb.TextClassifier, **flags):
    vocabulary = bb.load_vocabulary(FIXTURE / "run")
    return model_class(PARAMS | {"vocab_size": len(vocabulary)} | flags, vocabulary)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), do_export=True, export_format="huggingface")


def test_a_run_stores_its_architecture_and_resumes_with_no_flag_of_the_model(
    tmp_path, state_of, assert_same
):
    finished = state_of(train(tmp_path))
    assert archive_of_run(tmp_path).params["architecture"] == "mixer"
    (tmp_path / "checkpoints/ckpt-4.npz").unlink()
    trainer.run(task_class("classifier"), {"data_dir": FIXTURE, "output_dir": tmp_path})
    assert_same(state_of(tmp_path), finished, 0)
    with pytest.raises(ValueError, match=r"trained with gate_size=6 \(now 5\)"):
        train(tmp_path, gate_size=5)


@pytest.mark.parametrize("policy", ["full", pytest.param("tiled", marks=pytest.mark.slow)])
def test_policies_and_micro_batches_change_no_weight(
    run, tmp_path, state_of, assert_same, recomputations, policy
):
    train(tmp_path, recompute_granularity=policy, micro_batch_size=1)
    assert_same(state_of(tmp_path), state_of(run))
    if policy == "full":
        assert recomputations
    else:
        network = on_strings(recompute_granularity=policy).network
        reports = bb.recomputation_report(network, np.ones([2, 8], "int32"))
        assert [report.granularity for report in reports] == ["tiled", "tiled"]


def test_an_export_loads_as_its_family_and_answers_as_the_run(run, assert_same):
    assert json.loads((run / "huggingface/config.json").read_text())["gate_size"] == 6
    ours, exported = map(bb.TextClassifier.from_pretrained, (run, run / "huggingface"))
    assert backbone_of(exported).config.family == "mixer"
    assert_same(exported(TEXTS), ours(TEXTS))
    assert bb.TextEmbedder.from_pretrained(run)(TEXTS).shape == (2, 8)


def test_lora_and_frozen_layers_follow_the_backbones_own_parts(tmp_path, assert_same):
    model = on_strings(lora_rank=2, lora_targets="query,contract")
    layers = {w.path.rpartition("/")[0].removeprefix("bert/") for w in model.trainable_weights}
    assert layers == {"block_0/asks", "block_1/down", "classifier"}
    before, dense = model(TEXTS), backbone_of(model).stack[1].down
    kernel = dense.kernel.numpy()
    model.compile(keras.optimizers.SGD(10.0))
    model.fit(TEXTS, [0, 1], verbose=0)
    assert dense.lora_b.numpy().any() and (dense.kernel.numpy() == kernel).all()
    for layer in adapted_layers(model):
        layer.lora_b.assign(np.random.default_rng(0).normal(0, 1, layer.lora_b.shape))
    assert np.abs(model(TEXTS) - before).max() > 1e-3
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.get_weights(), model.get_weights(), 0)
    assert_same(loaded(TEXTS), model(TEXTS))
    bb.save_adapter(model, tmp_path / "adapter")
    assert_same(bb.TextClassifier.from_pretrained(tmp_path / "adapter")(TEXTS), model(TEXTS))
    merge_lora(loaded)
    assert_same(loaded(TEXTS), model(TEXTS))
    parts = {w.path.split("/")[1] for w in on_strings(num_frozen_layers=1).trainable_weights}
    assert parts == {"block_1", "classifier"}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: keras.layers.Dense(2), "build it before add_adapters"),
        (lambda: keras.layers.Conv1D(2, 1), "cannot adapt the Conv1D"),
    ],
)
def test_a_layer_that_lora_cannot_adapt_is_refused(layer, message):
    class Other(Mixer):
        def lora_targets(self, block):
            self.extra = layer()
            return {"query": [self.extra]}

    with pytest.raises(ValueError, match=message):
        Other(PARAMS | {"vocab_size": 9, "lora_rank": 2})


def test_an_export_takes_no_layer_for_a_head_because_of_its_name(tmp_path):
    with keras.name_scope("outer"):
        backbone = Mixer(PARAMS | {"vocab_size": 9})
    assert all(weight.path.startswith(backbone.weight_scope) for weight in backbone.weights)
    bb.save_pretrained(backbone, tmp_path)
    backbone.extra = Dense(8, 2, 0.3, name="outer/bert/classifier")
    with pytest.raises(ValueError, match="no place for outer/bert/classifier/kernel"):
        bb.save_pretrained(backbone, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "x", "y"),
    [
        (bb.MaskedLanguageModel, TEXTS, None),
        (bb.TextTagger, TEXTS, [[(4, 6, "ENTITY")], []]),
        (bb.QuestionAnswerer, [("ox", "the cat")], ["cat"]),
    ],
    ids=["pretraining", "tagging", "answering"],
)
def test_every_encoder_task_learns(model_class, x, y):
    model = on_strings(model_class, max_encoder_length=16, hidden_dropout_prob=0.0)
    model.compile(keras.optimizers.Adam(0.05))
    losses = model.fit(x, y, epochs=15, verbose=0).history["loss"]
    assert np.mean(losses[-3:]) < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("summarization", {}, "mixer has no decoder"),
        ("classifier", {"block_size": 4}, "block_size has no effect on the architecture mixer"),
        ("classifier", {"tensor_parallel_size": 2, "num_cpu_devices": 2}, "cannot be split"),
        ("classifier", {"gate_size": 0}, "gate_size must be a whole number from 1"),
        ("classifier", {"architecture": "other"}, "no architecture 'other'; use one of bigbird"),
    ],
)
def test_what_it_cannot_do_is_refused(tmp_path, task, flags, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", task, **flags)


@pytest.mark.slow
def test_the_planner_needs_only_the_backbones_policy(run, tmp_path, state_of, assert_same):
    longer = PARAMS | {"vocab_size": 99, "max_encoder_length": 512, "max_position_embeddings": 512}
    measured = []
    plan = bb.plan_memory(longer | {"num_hidden_layers": 4}, progress=measured.append)
    assert {line.split("'")[1] for line in measured if "'" in line} == {"block_0", "block_1"}
    assert plan.rows[0].activations > plan.rows[3].activations
    train(tmp_path, recompute_memory_budget="1GiB")
    assert_same(state_of(tmp_path), state_of(run))


@pytest.mark.slow
def test_fit_plans_a_budget_each_time(caplog):
    model = on_strings(recompute_memory_budget="1GiB")
    with caplog.at_level("INFO", "bigbird_ckpt"):
        losses = [model.fit(TEXTS, [0, 1], verbose=0).history["loss"] for _ in range(2)]
    assert np.isfinite(losses).all() and caplog.text.count("Planned") == 2
