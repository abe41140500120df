import json

import pytest

from bigbird_ckpt.summarization.run_summarization import input_fn_builder
from bigbird_ckpt.tasks.summarization import inputs
from bigbird_ckpt.tasks.summarization.rouge import rouge
from bigbird_ckpt.text.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.train(["cat dog fox"] * 5, 512)


def test_documents_get_no_special_id_and_a_cut_summary_loses_its_end(tmp_path, vocabulary, caplog):
    (tmp_path / "vocab.model").write_bytes(vocabulary.serialized)
    pairs = [("cat\ndog", "dog"), ("dog dog dog dog cat", "cat cat fox")]
    lines = (json.dumps({"document": d, "summary": s}) for d, s in pairs)
    (tmp_path / "validation.jsonl").write_text("\n".join(lines))
    caplog.set_level("INFO", "bigbird_ckpt")
    input_fn = input_fn_builder(tmp_path, tmp_path / "vocab.model", 4, 3, " fox ", False)
    [(documents, summaries)] = input_fn({"batch_size": 8}).as_numpy_iterator()
    cat, dog, fox = vocabulary.encode("cat dog fox")
    assert documents.tolist() == [[cat, fox, dog, 0], [dog] * 4]
    assert summaries.tolist() == [[dog, 1, 0], [cat, cat, fox]]
    assert "2 documents, 1 cut to 4 tokens; 1 summaries cut to 3" in caplog.text


def test_one_space_goes_before_a_special_token():
    assert inputs.TextRules("<n>").prepare("a \nb  [1] c < d > [e f]") == "a<n>b [1] c < d > [e f]"


@pytest.mark.parametrize(
    ("substitute", "text"), [("<n>", "cat\ndog é"), (" fox ", "cat fox dog é")]
)
def test_decoding_stops_at_the_end_id_and_restores_marked_newlines(vocabulary, substitute, text):
    ids = vocabulary.encode(inputs.TextRules(substitute).prepare("cat\ndog é"))
    assert inputs.decode([*ids, 1, *ids, 0], vocabulary, substitute) == text
    assert inputs.decode(ids, vocabulary, substitute) == text


def test_rouge_is_stemmed_f1_in_percent_with_sentences():
    scores = rouge([("Cats run. Dogs sleep.", "Dog sleeps. Cat running."), ("a b", "")])
    assert scores == pytest.approx({"rouge1": 50, "rouge2": 100 / 3, "rougeL": 25, "rougeLsum": 50})
