"""Published heads agree with their own libraries. Needs the `transformers` extra and the hub."""

import numpy as np
import pytest

from bigbird_ckpt import QuestionAnswerer, TextEmbedder, TextTagger

pytestmark = [pytest.mark.slow, pytest.mark.published]
TEXT = "Zoë Washington 😀 left the United Nations in 1998.\r\nShe now keeps bees near São Paulo."


def outputs(kind, name, *texts):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoded = tokenizer(*texts, return_tensors="pt")
    model = getattr(transformers, kind).from_pretrained(name).requires_grad_(False)
    return encoded.encodings[0], model, model(**encoded)


def test_the_spans_are_those_of_transformers_logits():
    name, expected = "distilbert/distilbert-base-cased-distilled-squad", []
    pairs = [(question, TEXT) for question in ("Where are the bees?", "Who left?", "When?")]
    for pair in pairs:
        encoding, _, found = outputs("AutoModelForQuestionAnswering", name, *pair)
        own = [i for i, text in enumerate(encoding.sequence_ids) if text == 1]
        spans = ((a, b) for a in own for b in own if 0 <= b - a < 30)
        a, b = max(spans, key=lambda x: found.start_logits[0, x[0]] + found.end_logits[0, x[1]])
        expected.append((encoding.offsets[a][0], encoding.offsets[b][1]))
    answers = QuestionAnswerer.from_pretrained(name, jit_compile=False).predict(pairs)
    assert [(x["start"], x["end"]) for x in answers] == expected
    assert answers[2]["answer"] == "1998"


def test_the_tags_are_those_of_transformers():
    name = "dslim/bert-base-NER"
    transformers = pytest.importorskip("transformers")
    theirs = transformers.pipeline("ner", name, aggregation_strategy="first")(TEXT)
    [ours] = TextTagger.from_pretrained(name, jit_compile=False).predict([TEXT])
    expected = [(x["start"], x["end"], x["entity_group"]) for x in theirs]
    assert [(x["start"], x["end"], x["label"]) for x in ours] == expected and len(expected) == 3
    np.testing.assert_allclose(*([x["score"] for x in y] for y in (ours, theirs)), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "ibm-granite/granite-embedding-small-english-r2"],
)
def test_the_vectors_are_those_of_sentence_transformers(name):
    library, texts = pytest.importorskip("sentence_transformers"), [TEXT, " Bees. "]
    theirs = library.SentenceTransformer(name, model_kwargs={"dtype": "float32"}).encode(texts)
    ours = TextEmbedder.from_pretrained(name, jit_compile=False).predict(texts)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
