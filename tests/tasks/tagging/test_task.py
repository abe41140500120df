"""`bigbird-ckpt tag`, on documents that need several windows."""

import csv
import json
import random

import keras
import pyarrow
import pytest
import tensorflow as tf
from pyarrow import parquet

from bigbird_ckpt import TextTagger

pytestmark = pytest.mark.xdist_group("tagging")  # they share a trained run

PHRASES = ["the\tO", "é\tO\n😀\tO", "cat\tB-PET", "ox\tB-WILD\nmole\tI-WILD"]
TEXT = "é 😀 the\r\ncat " + "the " * 30 + "ox mole"
SPANS = [(9, 12, "PET", "cat"), (133, 140, "WILD", "ox mole")]


def shown(spans):
    return [(x["start"], x["end"], x["label"], x["text"]) for x in spans]


@pytest.fixture(scope="module")
def root(tmp_path_factory, command, small_flags):
    root, rng = tmp_path_factory.mktemp("tagging"), random.Random(0)
    documents = ("\n".join(["-DOCSTART-\tO", *rng.choices(PHRASES, k=15)]) for _ in range(40))
    (root / "all.conll").write_text("\n\n".join(documents), encoding="utf-8")
    flags = f"--data_dir={root}/all.conll --output_dir={root}/run --num_train_epochs=15"
    command(f"tag {flags} {small_flags} --do_eval --do_export")
    return root


def test_it_learns(root):
    results = json.loads((root / "run/eval_results.json").read_text())
    assert (results["f1"], results["examples"], [*results["classes"]]) == (1, 4, ["PET", "WILD"])
    serve = tf.saved_model.load(str(root / "run/export")).signatures["serving_default"]
    assert serve(input_ids=tf.constant([[65, 66]]))["log_probs"].shape == (1, 24, 5)


def test_a_run_and_its_export_give_the_characters_of_a_tables_cell(root, command):
    with (root / "new.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text"], [TEXT]])
    command(f"tag --output_dir={root}/run --nodo_train --do_export --export_format=huggingface")
    for model in (f"--run_dir={root}/run", f"--init_checkpoint={root}/run/huggingface"):
        command(f"predict {model} --input_file={root}/new.csv --output_file={root}/out.csv")
        with (root / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            assert shown(csv.DictReader(file)) == [tuple(map(str, span)) for span in SPANS]
    (root / "none.txt").write_text("the")
    command(f"predict {model} --input_file={root}/none.txt --output_file={root}/out.csv")
    header = (root / "out.csv").read_text("utf-8-sig").replace('"', "")
    assert header == "id,start,end,label,text,score,format_version\n"


def test_the_keras_model_fits_with_lora_and_is_saved(root, tmp_path):
    model = TextTagger.from_pretrained(root / "run", lora_rank=2, jit_compile=False)
    spans = [[span[:3] for span in SPANS], ["O", "B-PET"]]
    assert model.fit([TEXT, ["the", "cat"]], spans, verbose=0).history["loss"][0] < 0.2
    model.save(tmp_path / "model.keras")
    assert shown(keras.saving.load_model(tmp_path / "model.keras").predict([TEXT])[0]) == SPANS


def test_a_type_that_training_never_saw_is_refused(root, command):
    (root / "other.conll").write_text("the O\n\nox B-FARM\n")
    flags = f"--init_checkpoint={root}/run --data_dir={root}/other.conll --output_dir={root}/other"
    assert "line 3: the type 'FARM' is not" in command(f"tag {flags} --nodo_train --do_eval", 1)


@pytest.mark.parametrize("names_in_file", [True, False])
def test_numbered_tags_have_the_datas_names_and_the_head_is_reordered(
    root, command, tmp_path, names_in_file
):
    names = ["O", "B-WILD", "I-WILD", "B-PET", "I-PET"]  # the run has PET first
    features = {"info": {"features": {"ner_tags": {"feature": {"names": names}}}}}
    columns = {"tokens": [["the", "cat", "the", "ox", "mole"]], "ner_tags": [[0, 3, 0, 1, 2]]}
    metadata = {"huggingface": json.dumps(features)} if names_in_file else None
    for name, word in (("train", "the"), ("test", "é")):
        columns["tokens"][0][0] = word
        parquet.write_table(pyarrow.table(columns, metadata=metadata), tmp_path / f"{name}.parquet")
    line = f"tag --data_dir={tmp_path} --output_dir={tmp_path}/run --do_eval --nojit_compile"
    start = f"--init_checkpoint={root}/run --max_encoder_length=24 --num_train_steps=1"
    if not names_in_file:
        assert "--tag_names" in command(f"{line} {start}", 1)
        start += f" --tag_names={','.join(names)}"
    assert "f1: 1.0000" in command(f"{line} {start}")
    assert json.loads((tmp_path / "run/tagging.config").read_text())["tag_names"] == names
    assert "f1: 1.0000" in command(f"{line} --nodo_train")
