"""ModernBERT under each policy, in runs, and as Hugging Face stores it."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import bigbird_ckpt as bb
from bigbird_ckpt.models.backbone import backbone_of
from bigbird_ckpt.models.modernbert.backbone import ModernBert
from bigbird_ckpt.pretrained.archive import archive_of_run
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.sizing import footprint
from bigbird_ckpt.training.sizing.peak import Forecast
from bigbird_ckpt.training.stepping import steps
from bigbird_ckpt.training.stepping.passes import lengths_under_limit, needed_length
from bigbird_ckpt.training.task import task_class

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL, VOCABULARY = FIXTURES / "huggingface/modernbert", FIXTURES / "formats/1/run/vocab.model"
PARAMS = {"architecture": "modernbert", "hidden_size": 8, "num_attention_heads": 2}
PARAMS |= {"intermediate_size": 8, "num_hidden_layers": 2, "local_attention": 8}
PARAMS |= {"initializer_range": 0.3, "activation_dropout_prob": 0.1}
TEXTS = ["the ox", "the cat the cat"]


def gradients(policy, ids, dtype="float32"):
    keras.utils.set_random_seed(0)
    model = ModernBert(PARAMS | {"vocab_size": 40} | policy, dtype=dtype)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            sequence, pooled = (tf.cast(x, "float32") for x in model(ids, training=True))
            loss = tf.reduce_mean(tf.sin(sequence[ids > 0])) + tf.reduce_mean(tf.sin(pooled))
        return loss, tape.gradient(loss, model.trainable_weights)

    return step()


def padded_ids(lengths):
    ids = np.random.default_rng(0).integers(1, 40, (len(lengths), max(lengths)), np.int32)
    return tf.constant(ids * (np.arange(max(lengths)) < np.array(lengths)[:, None]), tf.int32)


@pytest.mark.parametrize(
    "policy",
    [
        {"recompute_granularity": "full"},
        {"recompute_granularity": "selective", "recompute_modules": "core_attn,mlp"},
    ],
    ids=["full", "selective"],
)
def test_a_policy_changes_no_gradient_with_dropout_and_padding(policy, assert_same):
    ids = padded_ids([30, 11])
    assert_same(gradients(policy, ids), gradients({}, ids))


@pytest.mark.slow
def test_mixed_precision_stays_near_float32_in_tiles(assert_same):
    ids, local = padded_ids([30, 11]), {"num_hidden_layers": 1, "layer_pattern": "L"}
    tiled = gradients(local | {"recompute_tile_size": 8}, ids, "mixed_float16")
    assert_same(tiled, gradients(local, ids), 0.03)


def test_positions_stay_exact_where_bfloat16_cannot_count(assert_same):
    ids = padded_ids([700])
    exact, rounded = (
        ModernBert(PARAMS | {"vocab_size": 40}, dtype=x) for x in ("float32", "mixed_bfloat16")
    )
    rounded.set_weights(exact.get_weights())
    assert np.abs(exact(ids)[0] - tf.cast(rounded(ids)[0], "float32"))[:, 600:].mean() < 0.02


@pytest.mark.parametrize(("name", "task"), [("", "classifier"), ("_tagger", "tagging")])
def test_an_export_has_the_tensors_and_settings_that_came_in(tmp_path, name, task):
    source = Path(f"{MODEL}{name}")
    bb.save_pretrained(bb.from_pretrained(source, task), tmp_path)
    ours, theirs = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (tmp_path, source)
    )
    np.testing.assert_equal(ours, theirs)
    assert open_source(tmp_path).params.items() >= open_source(source).params.items()


def changed(tmp_path, **changes):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_both_forms_of_the_config_are_read(tmp_path):
    older = {"layer_types": None, "rope_parameters": None, "global_attn_every_n_layers": 2}
    older |= {"global_rope_theta": 50, "local_rope_theta": None}
    params = open_source(changed(tmp_path, **older)).params
    assert (params["layer_pattern"], params["local_rope_theta"]) == ("GL", 50)
    assert open_source(MODEL).params["layer_pattern"] == "GLL"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention"]}, "for each of its 4 layers"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_type='yarn'"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ({"classifier_pooling": "max"}, "pooling must be one of first, mean"),
        ({"classifier_activation": "mish"}, "activation 'mish'"),
        ({"norm_bias": True}, "lacks 9 of the tensors"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        open_source(changed(tmp_path, **changes))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder as a hub holds it, with a tokenizer, and beside it documents of many lengths."""
    folder, vocabulary = tmp_path_factory.mktemp("published"), bb.load_vocabulary(VOCABULARY)
    keras.utils.set_random_seed(0)
    sizes = {"vocab_size": len(vocabulary), "max_position_embeddings": 600, "num_hidden_layers": 1}
    model = bb.MaskedLanguageModel(PARAMS | sizes | {"max_encoder_length": 600}, vocabulary)
    bb.save_pretrained(model, folder / "model")
    (folder / "model/bigbird_ckpt.json").unlink()
    rows = ({"text": "the cat " * n, "label": n % 2} for n in (3, 4, 5, 150))
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def train(published, folder, **flags):
    paths = {"init_checkpoint": published / "model", "data_dir": published / "train.jsonl"}
    steps = {"num_train_steps": 2, "save_checkpoints_steps": 1, "train_batch_size": 4}
    update = {"optimizer": "SGD", "learning_rate": 0.1, "num_warmup_steps": 0}
    trainer.run(task_class("classifier"), paths | steps | update | flags | {"output_dir": folder})
    return folder


PLAIN = {"use_gradient_checkpointing": False, "jit_compile": False}


@pytest.fixture
def shapes(monkeypatch):
    """Collects the shape of the ids in each pass of training."""
    seen, passes_of = [], steps.passes_of_documents

    def noted(*arguments):
        passes = passes_of(*arguments)
        seen.extend(tuple(x.parts[0][0].shape) for x in passes)
        return passes

    monkeypatch.setattr(steps, "passes_of_documents", noted)
    return seen


def test_a_pass_is_as_long_as_its_documents_and_gives_the_same_update(
    published, tmp_path, monkeypatch, shapes, state_of, assert_same
):
    short = train(published, tmp_path / "short", **PLAIN, micro_batch_size=1)
    assert sorted(set(shapes)) == [(1, 64), (1, 512)]
    monkeypatch.setattr(ModernBert, "skips_padding", True)
    whole = train(published, tmp_path / "whole", **PLAIN)
    assert shapes[-1] == (4, 600)
    assert_same(state_of(short), state_of(whole))


def test_under_a_memory_limit_passes_have_few_lengths():
    params = PARAMS | {"max_encoder_length": 4096, "max_position_embeddings": 4096}
    free = task_class("classifier")(params)
    found = [
        [
            needed_length(task.settings, np.where(np.arange(4096) < n, pad + 1, pad))
            for n in (1, 256, 257, 700, 1025, 4096)
        ]
        for task in (free, free.updated(memory_limit="9GiB"))
        for pad in [task.settings.model.pad_id]
    ]
    assert found == [[64, 256, 512, 768, 1536, 4096], [256, 256, 1024, 1024, 4096, 4096]]


@pytest.mark.parametrize(
    ("whole", "expected"), [(40, [40]), (600, [256, 600]), (3000, [256, 768, 3000])]
)
def test_a_memory_limit_foresees_its_lengths_and_they_are_usual_ones(whole, expected):
    free = task_class("classifier")(PARAMS | {"max_encoder_length": whole}).settings
    limited = free.replace(memory_limit="9GiB")
    rows = [(np.arange(whole) < n) + free.model.pad_id for n in range(0, whole + 1, 20)]
    usual, few = ({needed_length(x, row) for row in rows} for x in (free, limited))
    assert lengths_under_limit(limited) == sorted(few) == expected and few <= usual


@pytest.mark.slow
def test_by_default_a_run_is_tiled_at_the_whole_length_and_resumes_exactly(
    published, tmp_path, monkeypatch, shapes, state_of, assert_same
):
    monkeypatch.setattr(footprint, "_LARGE", 0)  # so that it compiles ahead, as a real model does
    finished = state_of(run := train(published, tmp_path / "run"))
    params = archive_of_run(run).params
    assert params["use_gradient_checkpointing"] and params["max_encoder_length"] == 600
    assert sorted(set(shapes)) == [(1, 64), (1, 512)]
    (run / "checkpoints/ckpt-2.npz").unlink()
    trainer.run(
        task_class("classifier"), {"data_dir": published / "train.jsonl", "output_dir": run}
    )
    assert_same(state_of(run), finished, 0)
    assert_same(state_of(train(published, tmp_path / "plain", **PLAIN)), finished)


@pytest.mark.slow
def test_two_replicas_take_the_step_of_one(
    published, tmp_path, monkeypatch, strategy, state_of, assert_same
):
    flags = PLAIN | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    flags |= {"activation_dropout_prob": 0.0}
    alone = state_of(train(published, tmp_path / "one", **flags))
    monkeypatch.setattr(
        "bigbird_ckpt.training.stepping.layout.choose_strategy", lambda _: (strategy, 0)
    )
    both = state_of(train(published, tmp_path / "two", **flags, train_batch_size=2))
    weights = [name for name in alone if name.endswith(("kernel", "gamma", "embeddings"))]
    assert_same(*([state[name] for name in weights] for state in (both, alone)))


@pytest.mark.slow
def test_lora_in_8_bits_under_a_limit_exports_and_plans(published, tmp_path, assert_same):
    flags = {"lora_rank": 2, "optimizer": "AdamW8bit", "max_encoder_length": 64}
    flags |= PLAIN | {"memory_limit": "64GiB", "do_export": True, "export_format": "peft"}
    run = train(published, tmp_path, **flags)
    ours, exported = (bb.TextClassifier.from_pretrained(x, **PLAIN) for x in (run, run / "peft"))
    assert_same(exported(TEXTS), ours(TEXTS))
    targets = json.loads((run / "peft/adapter_config.json").read_text())["target_modules"]
    assert targets == ["model.layers.0.attn.Wqkv"]
    params = PARAMS | {"vocab_size": 99, "max_encoder_length": 1024, "num_hidden_layers": 1}
    forecast = Forecast(task_class("classifier")(params), may_run=False)
    plain, tiled = (forecast.peak(bb.RecomputePolicy(x)).activations for x in (None, "tiled"))
    assert plain > 4 * tiled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "x", "y"),
    [
        (bb.TextClassifier, TEXTS, [0, 1]),
        (bb.MaskedLanguageModel, TEXTS, None),
        (bb.TextTagger, TEXTS, [[(4, 6, "ENTITY")], []]),
        (bb.QuestionAnswerer, [("ox", "the cat")], ["cat"]),
    ],
    ids=["classifier", "pretraining", "tagging", "answering"],
)
def test_every_task_learns_and_is_saved(published, tmp_path, assert_same, model_class, x, y):
    model = model_class.from_pretrained(published / "model", max_encoder_length=16, **PLAIN)
    pooler = backbone_of(model).pooler.dense.kernel
    before = pooler.numpy()
    model.compile(keras.optimizers.Adam(0.05))
    losses = model.fit(x, y, epochs=15, verbose=0).history["loss"]
    assert np.mean(losses[-3:]) < 0.7 * losses[0] and (pooler.numpy() != before).any()
    model.save(tmp_path / "model.keras")
    assert_same(
        keras.saving.load_model(tmp_path / "model.keras").get_weights(), model.get_weights(), 0
    )


@pytest.mark.slow
def test_a_saved_model_takes_a_short_document_as_it_is(published, tmp_path, assert_same):
    model = bb.TextTagger.from_pretrained(published / "model")
    model.export(tmp_path)
    ids = padded_ids([9])
    served = tf.saved_model.load(tmp_path).signatures["serving_default"](input_ids=ids)
    assert_same(served["log_probs"], tf.nn.log_softmax(model.network(ids)))
