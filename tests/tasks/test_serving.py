"""A SavedModel answers whole documents as `predict` does."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from bigbird_ckpt import TextClassifier, TextEmbedder, load_vocabulary
from bigbird_ckpt.pretrained.huggingface.sentence_modules import SentenceModules
from bigbird_ckpt.tasks.classification.task import ClassifierTask
from bigbird_ckpt.tasks.embedding.task import EmbeddingTask
from bigbird_ckpt.tasks.rows import Rows

RUN = Path(__file__).parents[1] / "fixtures/formats/1/run"
TEXTS = ["the ox", "The cat\nand the mole. " * 9, "ΟΔΟΣ [SEP] ﬁn 東京 " * 5]
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY |= {"max_encoder_length": 16, "jit_compile": False, "initializer_range": 0.5}
PROMPTS = [{}, {"prompt": "the "}, {"prompt": "the ca", "pools_prompt": False}]
SERVE = """
import json, sys, numpy, tensorflow as tf
folder, name, inputs = json.load(sys.stdin)
if "text" in name:
    import tensorflow_text
model = tf.saved_model.load(folder)
outputs = model.signatures[name](**{k: tf.constant(x) for k, x in inputs.items()})
assert "bigbird_ckpt" not in sys.modules
print(json.dumps({k: x.numpy().tolist() for k, x in outputs.items()}))
"""


@pytest.fixture(scope="module")
def vocabulary():
    return load_vocabulary(RUN)


@settings(max_examples=60)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=3),
    length=st.integers(14, 30),
    overlap=st.sampled_from([None, 0, 1]),
    cuts=st.booleans(),
    keeps_end=st.booleans(),
    kind=st.sampled_from(["one", "pair", *PROMPTS]),
)
def test_the_graph_divides_as_the_task_does(sizes, length, overlap, cuts, keeps_end, kind):
    vocabulary = load_vocabulary(RUN / "vocab.model")
    vocabulary.keeps_end = keeps_end
    flags = {"max_encoder_length": length, "window_overlap": overlap, "cut_documents": cuts}
    if isinstance(kind, dict):
        task = EmbeddingTask(flags, SentenceModules(**kind))
    else:
        task = ClassifierTask(flags | {"text_pair_column": "second" if kind == "pair" else None})
    [reader] = task.document_readers(vocabulary)
    texts = [[("t ox the mole cat " * 9)[:n] + "x" for n in pair][: reader.texts] for pair in sizes]
    records = Rows(
        [x if len(x) > 1 else x[0] for x in texts], ["text", "text_pair"][: reader.texts]
    )
    windows = [
        (i, x) for i, record in enumerate(records) for x in task.encode(record, vocabulary)[0]
    ]
    prepared = (reader.prepare(tf.constant(side)).numpy() for side in zip(*texts, strict=True))
    ids = (tf.ragged.constant([vocabulary.encode(x.decode()) for x in side]) for side in prepared)
    fields, owners = reader.divide(*ids)
    assert owners.numpy().tolist() == [owner for owner, _ in windows]
    assert [x.to_list() for x in fields] == [*map(list, zip(*(x for _, x in windows), strict=True))]


def padded(vocabulary, texts):
    ids = tf.ragged.constant([vocabulary.encode(text) for text in texts])
    return ids.to_tensor(vocabulary.special("pad")).numpy().tolist()


def served_elsewhere(folder, name, **inputs):
    question = json.dumps([str(folder), name, inputs])
    done = subprocess.run(
        [sys.executable, "-c", SERVE], input=question, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_classifier_serves_ids_and_text(vocabulary, tmp_path):
    model = TextClassifier(TINY | {"num_labels": 3, "substitute_newline": " \\1 "}, vocabulary)
    model.export(tmp_path)
    expected = model.predict(TEXTS, verbose=0)
    ids = padded(vocabulary, [text.replace("\n", " \\1 ") for text in TEXTS])
    served = tf.saved_model.load(tmp_path).signatures["documents"](input_ids=tf.constant(ids))
    np.testing.assert_allclose(np.exp(served["log_probs"]), expected, atol=1e-5)
    served = served_elsewhere(tmp_path / "with_tokenizer", "texts", input_text=TEXTS)
    np.testing.assert_allclose(np.exp(served["log_probs"]), expected, atol=1e-5)
    manifest = json.loads((tmp_path / "assets.extra/bigbird_ckpt.json").read_text())
    assert manifest["windows"]["window_overlap"] == 3


@pytest.mark.slow
def test_a_reranker_serves_pairs_without_tensorflow_text(vocabulary, tmp_path):
    model = TextClassifier(TINY | {"problem_type": "regression"}, vocabulary)
    model.export(tmp_path)
    hits = sorted(model.rerank("the ox", TEXTS, verbose=0), key=lambda hit: hit["index"])
    inputs = {
        "input_ids": padded(vocabulary, ["the ox"] * 3),
        "pair_ids": padded(vocabulary, TEXTS),
    }
    served = served_elsewhere(tmp_path, "document_pairs", **inputs)
    np.testing.assert_allclose(np.ravel(served["value"]), [x["score"] for x in hits], atol=1e-4)


@pytest.mark.slow
def test_an_embedder_serves_documents_and_a_later_export_leaves_no_older_model(
    vocabulary, hub_model, words, tmp_path
):
    modules = SentenceModules(("mean", "max", "cls"), True, lower_case=True, prompt="The ")
    model, folder = (
        TextEmbedder(TINY | {"vocab_size": len(vocabulary)}, vocabulary, modules),
        tmp_path / "out",
    )
    model.export(folder)
    serve = tf.saved_model.load(folder / "with_tokenizer").signatures["serving_default"]
    expected = model.predict(TEXTS, verbose=0)
    np.testing.assert_allclose(serve(input_text=tf.constant(TEXTS))["vector"], expected, atol=1e-5)
    model, texts = TextEmbedder.from_pretrained(hub_model("modernbert")), [words(4), words(200)]
    model.export(folder)
    assert not [path for path in (folder / "with_tokenizer").rglob("*") if path.is_file()]
    serve = tf.saved_model.load(folder).signatures["documents"]
    vectors = serve(input_ids=tf.constant(padded(model.vocabulary, texts)))["vector"]
    np.testing.assert_allclose(vectors, model.predict(texts, verbose=0), atol=1e-5)
