"""`bigbird-ckpt answer`, on contexts that need several windows."""

import json
import random

import numpy as np
import pytest
import tensorflow as tf

from bigbird_ckpt import QuestionAnswerer
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.tasks.answering import inputs

pytestmark = pytest.mark.xdist_group("answering")  # they share a trained run


def example(rng, has_answer):
    before, after = ("the cat " * rng.randint(0, 9) for _ in range(2))
    before = rng.choice(["", "é😀\r\n "]) + before
    answers = [{"text": "ox mole", "answer_start": len(before) + rng.choice([0, 0, 1])}]
    context = f"{before}{'ox mole ' * has_answer}{after}the"
    return {"question": "the", "context": context, "answers": answers * has_answer}


RNG = random.Random(0)
EXAMPLES = [example(RNG, index % 4 > 0) for index in range(40)]
EXPECTED = [
    (c.find("ox"), c.find("ox") + 7) if "ox" in c else (0, 0)
    for c in (x["context"] for x in EXAMPLES)
]


@pytest.fixture(scope="module")
def root(tmp_path_factory, command, small_flags):
    root = tmp_path_factory.mktemp("answering")
    (root / "all.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    flags = f"--data_dir={root}/all.jsonl --output_dir={root}/run --num_train_epochs=6"
    (root / "log").write_text(command(f"answer {flags} {small_flags} --do_eval --do_export"))
    return root


def test_it_learns_and_reports_repairs(root):
    results = json.loads((root / "run/eval_results.json").read_text())
    assert (results["exact_match"], results["f1"], results["examples"]) == (100, 100, 4)
    assert "were not at their answer_start" in (root / "log").read_text()
    assert len((root / "run/answers.jsonl").read_text().splitlines()) == 4


def test_a_run_and_its_export_give_the_characters_of_the_answer(root, command):
    command(f"answer --output_dir={root}/run --nodo_train --do_export --export_format=huggingface")
    for model in (f"--run_dir={root}/run", f"--init_checkpoint={root}/run/huggingface"):
        files = f"--input_file={root}/all.jsonl --output_file={root}/out.json"
        assert "windows" in command(
            f"predict {model} {files}" + " --allow_no_answer" * ("init" in model)
        )
        answers = json.loads((root / "out.json").read_text())
        assert [(x["start"], x["end"]) for x in answers] == EXPECTED
        assert {x["answer"] for x in answers} == {"", "ox mole"}
        assert all(0.5 < x["score"] <= 1 for x in answers)


def test_the_keras_model_and_the_saved_model_agree(root):
    model = QuestionAnswerer.from_pretrained(root / "run", jit_compile=False)
    record = Record([("question", "the"), ("context", "the ox mole cat")], "")
    [fields] = inputs.Question.of(
        record, model.vocabulary, model.task.settings, model.task.options
    ).fields
    named = {n: tf.constant([x]) for n, x in zip(model.task.serving_inputs, fields, strict=True)}
    served = tf.saved_model.load(str(root / "run/export")).signatures["serving_default"](**named)
    [answer] = model.predict([("the", "the ox mole cat")], verbose=0)
    assert answer["answer"] == "ox mole"
    np.testing.assert_allclose(served["span_score"], [answer["score"]], atol=1e-5)
    pairs = [(x["question"], x["context"]) for x in EXAMPLES]
    assert model.evaluate(pairs[:8], [x["answers"] for x in EXAMPLES[:8]], verbose=0) < 0.1


def test_each_window_that_holds_a_right_span_points_at_it(root):
    model = QuestionAnswerer.from_pretrained(root / "run", jit_compile=False)
    context = "ox " + "the " * 60 + "mole"
    answers = [{"text": x, "answer_start": context.find(x)} for x in ("ox", "mole", "a wording")]
    record = Record([("question", "the"), ("context", context), ("answers", answers)], "")
    store = model.task.tokenize([record], model.vocabulary)
    windows = map(store.example, range(len(store)))
    spans = [model.vocabulary.decode(ids[first : last + 1]) for ids, _, _, (first, last) in windows]
    assert spans == ["ox", "", "", "mole"]


def test_a_question_is_never_cut(root, command):
    (root / "long.jsonl").write_text(json.dumps({"question": "the " * 30, "context": "ox"}))
    printed = command(f"predict --run_dir={root}/run --input_file={root}/long.jsonl", 1)
    assert "long.jsonl, line 1: beside a question of 30 tokens" in printed
