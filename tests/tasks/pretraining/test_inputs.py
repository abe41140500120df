import json

import pytest
import tensorflow as tf

from bigbird_ckpt.pretrain.run_pretraining import input_fn_builder
from bigbird_ckpt.text.vocabulary import Vocabulary

EXAMPLE = {
    "input_ids": [65, 67, 66, 300, 66, 0, 0, 0],
    "segment_ids": [0, 0, 0, 1, 1, 0, 0, 0],
    "masked_lm_positions": [1, 3, 0, 0],
    "masked_lm_ids": [301, 300, 0, 0],
    "masked_lm_weights": [1.0, 1.0, 0.0, 0.0],
    "next_sentence_labels": [1],
}


@pytest.fixture
def read(tmp_path):
    vocabulary = Vocabulary.train(["cat dog fox"] * 5, 512)
    (tmp_path / "vocab.model").write_bytes(vocabulary.serialized)

    def read(preprocessed=True):
        input_fn = input_fn_builder(
            tmp_path, tmp_path / "vocab.model", 1.0, 6, 3, preprocessed, " fox ", False
        )
        return next(iter(input_fn({"batch_size": 9})))

    read.vocabulary = vocabulary
    return read


def test_berts_tfrecords_are_fitted_to_the_flags(tmp_path, read):
    example = tf.train.Example()
    for name, values in EXAMPLE.items():
        feature = example.features.feature[name]
        (feature.float_list if "weights" in name else feature.int64_list).value.extend(values)
    with tf.io.TFRecordWriter(str(tmp_path / "test.tfrecord")) as writer:
        writer.write(example.SerializeToString())
    batch = read()
    assert batch["masked_lm_weights"].dtype == tf.float32
    assert batch.pop("next_sentence_labels").numpy().tolist() == [1]
    assert {name: x.numpy()[0].tolist() for name, x in batch.items()} == {
        name: EXAMPLE[name][: 3 if "masked" in name else 6] for name in list(EXAMPLE)[:5]
    }
    with pytest.raises(ValueError, match="give --preprocessed_data"):
        read(preprocessed=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [65] * 8}, "8 tokens; raise --max_encoder_length"),
        ({"input_ids": [9999] * 8}, "holds 9999.*vocabulary's size"),
        ({"input_ids": "65 66"}, "holds '65 66'"),
        ({"segment_ids": [0]}, "one length"),
        ({"masked_lm_positions": [8, 0, 0, 0]}, "length of input_ids is 8"),
        ({"masked_lm_positions": [5, 0, 0, 0]}, "position 5 is padding"),
        ({"masked_lm_weights": [1, 1, 1, 1]}, "4 predictions; raise"),
        ({"masked_lm_weights": [0.5, 1, 0, 0]}, "holds 0.5"),
        ({"next_sentence_labels": [0, 1]}, "2 values"),
    ],
)
def test_a_bad_record_is_named(tmp_path, read, change, message):
    (tmp_path / "test.jsonl").write_text(f"{json.dumps(EXAMPLE)}\n{json.dumps(EXAMPLE | change)}")
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.txt", "cat fox dog\r\n\r\ndog"),
        ("test.jsonl", '{"text":"cat\\ndog"}\n{"text":"dog"}'),
    ],
)
def test_plain_text(tmp_path, read, name, content):
    (tmp_path / name).write_text(content, newline="")
    cat, dog, fox = read.vocabulary.encode("cat dog fox")
    assert read(False)["masked_lm_ids"].numpy().tolist() == [[cat, fox, dog], [dog, 0, 0]]
