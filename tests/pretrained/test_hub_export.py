"""What an export in Hugging Face's format holds, and what is refused."""

import gc
import json
import tracemalloc
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import safetensors.numpy

from bigbird_ckpt import BertModel, from_pretrained, save_pretrained
from bigbird_ckpt.text.vocabulary import Vocabulary

MODELS = Path(__file__).parents[1] / "fixtures/huggingface"


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "big_bird", "answerer", "bart"])
def test_an_export_has_the_tensors_and_settings_that_came_in(name, tmp_path):
    if name == "answerer":
        model = from_pretrained(MODELS / name, "answering")
    else:
        model = from_pretrained(MODELS / name, None if name == "bart" else "classifier")
    save_pretrained(model, tmp_path)
    folders = tmp_path, MODELS / name
    ours, theirs = (safetensors.numpy.load_file(f / "model.safetensors") for f in folders)
    assert ours.keys() == theirs.keys()
    for key in theirs.keys() - ({"bert.pooler.weight", "bert.pooler.bias"}):
        unused_rows = 2 * ("position" in key and name in ("roberta", "bart"))
        np.testing.assert_array_equal(ours[key][unused_rows:], theirs[key][unused_rows:], key)
    ours, theirs = map(config_of, folders)
    ours.pop("problem_type", None)
    assert {key: theirs.get(key) for key in ours} == ours


def test_generation_settings_go_back(tmp_path):
    save_pretrained(from_pretrained(MODELS / "bart"), tmp_path)
    ours, theirs = (config_of(x, "generation_config.json") for x in (tmp_path, MODELS / "bart"))
    assert ours.pop("repetition_penalty") == 1 and ours["max_length"] == 13
    assert {key: theirs.get(key) for key in ours} == ours


def test_labels_and_the_problem_go_back(copied, tmp_path):
    folder = copied("bert", problem_type="multi_label_classification")
    save_pretrained(from_pretrained(folder, "classifier"), tmp_path / "out")
    assert config_of(tmp_path / "out")["problem_type"] == "multi_label_classification"
    save_pretrained(from_pretrained(MODELS / "tagger", "tagging"), tmp_path / "out")
    assert config_of(tmp_path / "out")["id2label"] == config_of(MODELS / "tagger")["id2label"]


def test_a_plain_answering_head_goes_back_inside_bigbirds(tmp_path, assert_same):
    model, ids = (
        from_pretrained(MODELS / "big_bird", "answering", layer_norm_epsilon=1e-5),
        np.arange(4, 40)[None],
    )
    save_pretrained(model, tmp_path)
    again = from_pretrained(tmp_path, "answering")
    assert again.has_feed_forward and not model.has_feed_forward
    assert_same(again(ids), model(ids), 1e-4)


@pytest.mark.parametrize(
    ("name", "task", "changes", "message"),
    [
        ("bert", "classifier", {"pooling": "mean"}, "--pooling=first"),
        ("big_bird", None, {"attention_rules": "upstream", "max_encoder_length": 600}, "rules=hug"),
        ("distilbert", "classifier", {"max_encoder_length": 1024}, "--pooler_act=gelu_erf"),
        ("bart", None, {"max_encoder_length": 1024}, "no post-norm .* --export_format=saved_model"),
    ],
)
def test_an_export_that_would_disagree_is_refused(tmp_path, name, task, changes, message):
    with pytest.raises(ValueError, match=message):
        save_pretrained(from_pretrained(MODELS / name, task, **changes), tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["head", "classifier"])
def test_a_custom_head_is_not_dropped(tmp_path, name):
    ids = keras.Input([9], dtype="int32")
    pooled = from_pretrained(MODELS / "bert")(ids)[1]
    with pytest.raises(ValueError, match=f"no place for {name}/kernel.*only its BertModel"):
        save_pretrained(keras.Model(ids, keras.layers.Dense(2, name=name)(pooled)), tmp_path)


def test_a_second_export_keeps_only_the_users_own_files(copied, tmp_path):
    out, bert = tmp_path / "out", from_pretrained(MODELS / "bert")
    save_pretrained(from_pretrained(MODELS / "bart"), out, Vocabulary.train(["a b"], 512))
    (out / "README.md").write_text("Mine")
    save_pretrained(bert, out)
    names = {"README.md", "bigbird_ckpt.json", "config.json", "model.safetensors"}
    assert {path.name for path in out.iterdir()} == names
    (out / "vocab.txt").touch()
    with pytest.raises(ValueError, match="vocab.txt would be read as part"):
        save_pretrained(bert, out)
    with pytest.raises(ValueError, match="in the way"):
        save_pretrained(bert, copied("bert"))


def test_exporting_and_loading_hold_one_tensor_at_a_time(tmp_path, python_peak):
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": 99}
    model = BertModel(sizes | {"max_encoder_length": 64, "max_position_embeddings": 64})

    def export_and_load():
        save_pretrained(model, tmp_path)
        loaded = from_pretrained(tmp_path)
        assert loaded.count_params() == model.count_params()
        return loaded

    def note_peak():
        """An array that happens to be aligned becomes its weight, and is then no further copy."""
        loaded, (_, peak) = export_and_load(), tracemalloc.get_traced_memory()
        adopted = tracemalloc.Filter(True, "*constant_op.py", domain=np.lib.tracemalloc_domain)
        weights = tracemalloc.take_snapshot().filter_traces([adopted]).traces
        peaks.append(peak - sum(x.size for x in weights))
        del loaded

    peaks = []
    export_and_load()  # The first call also imports modules and fills caches.
    gc.collect()  # Earlier tests must not decide when garbage is freed.
    python_peak(note_peak)
    assert peaks[0] < 4 * model.count_params() / 3
    assert not any(str(tmp_path) in mapped.path for mapped in psutil.Process().memory_maps())
