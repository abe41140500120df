import pytest
import tensorflow as tf

from bigbird_ckpt.classifier.run_classifier import input_fn_builder
from bigbird_ckpt.text.vocabulary import Vocabulary


@pytest.fixture
def vocabulary(tmp_path):
    vocabulary = Vocabulary.train(["cat dog fox"] * 5, 512)
    (tmp_path / "vocab.model").write_bytes(vocabulary.serialized)
    return vocabulary


def test_documents_are_cut_framed_and_padded_and_none_is_dropped(tmp_path, vocabulary, caplog):
    (tmp_path / "test.jsonl").write_text(
        '{"text": "cat", "label": 4}\n'
        '{"text": "cat\\ndog", "label": 0}\n'
        '{"text": "dog dog dog cat", "label": 1}\n'
    )
    caplog.set_level("INFO", "bigbird_ckpt")
    input_fn = input_fn_builder(tmp_path, tmp_path / "vocab.model", 5, " fox ", False)
    cat, dog, fox = vocabulary.encode("cat dog fox")
    assert [(x.numpy().tolist(), y.numpy().tolist()) for x, y in input_fn({"batch_size": 2})] == [
        ([[65, cat, 66, 0, 0], [65, cat, fox, dog, 66]], [4, 0]),
        ([[65, dog, dog, dog, 66]], [1]),
    ]
    assert "3 documents, 1 cut to 5 tokens" in caplog.text


def test_training_data_is_endless_with_static_shapes(data_dir, tmp_path, vocabulary):
    input_fn = input_fn_builder(data_dir, tmp_path / "vocab.model", 64, None, True, tmp_path / "t")
    dataset = input_fn({"batch_size": 3})
    assert dataset.element_spec == (tf.TensorSpec((3, 64), "int32"), tf.TensorSpec(3, "int32"))
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
