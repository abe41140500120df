import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from pyarrow import parquet

from bigbird_ckpt import TextEmbedder, from_pretrained, load_vocabulary, save_pretrained
from bigbird_ckpt.tasks.rows import Rows

RUN = Path(__file__).parents[1] / "fixtures/formats/1/run"
TEXTS = ["the ox", "the cat " * 9 + "mole"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentences")
    save_pretrained(from_pretrained(RUN), folder, load_vocabulary(RUN))
    (folder / "pool").mkdir()
    kinds = {"Transformer": "", "Pooling": "pool", "Normalize": "norm"}
    files = {
        "modules.json": [{"type": f"models.{kind}", "path": path} for kind, path in kinds.items()],
        "pool/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 8},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def test_each_format_has_the_folders_pooling_over_the_whole_document(folder, command, tmp_path):
    rows = (json.dumps({"doc": f"d{i}", "text": text}) for i, text in enumerate(TEXTS))
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    line = f"embed --init_checkpoint={folder} --input_file={tmp_path}/in.jsonl --id_column=doc"
    for ending in ("npy", "parquet"):
        command(f"{line} --output_file={tmp_path}/out.{ending} --window_overlap=0")
    vectors, table = np.load(tmp_path / "out.npy"), parquet.read_table(tmp_path / "out.parquet")
    ids = [json.loads(x)["doc"] for x in (tmp_path / "out.ids.jsonl").read_text().splitlines()]
    assert ids == table["doc"].to_pylist() == ["d0", "d1"]
    np.testing.assert_array_equal(table["vector"].to_pylist(), vectors)
    encoder, vocabulary = from_pretrained(RUN), load_vocabulary(RUN)
    for vector, ids in zip(vectors, map(vocabulary.encode, TEXTS), strict=True):
        parts = [
            encoder(np.array([[65, *ids[i : i + 6], 66]]))[0][0] for i in range(0, len(ids), 6)
        ]
        states = np.concatenate([parts[0][:1], *(x[1:-1] for x in parts), parts[-1][-1:]])
        expected = np.concatenate([states.max(0), states.mean(0)])
        np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-5)
    assert "Cannot write vectors" in command(f"{line} --output_file={tmp_path}/out.csv", 1)


def test_the_keras_model_gives_the_same_when_called_and_once_saved(folder, tmp_path):
    model = TextEmbedder.from_pretrained(folder, jit_compile=False)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(TEXTS), model.predict(TEXTS, verbose=0), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"type": "Dense", "path": ""}], "has the modules Dense"),
        ("pool/config.json", {"pooling_mode": "lasttoken"}, "pools with lasttoken"),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, "hidden_act="),
    ],
)
def test_what_is_not_followed_is_refused(folder, tmp_path, name, content, message):
    (shutil.copytree(folder, tmp_path / "copy") / name).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        TextEmbedder.from_pretrained(tmp_path / "copy")


@pytest.fixture
def prompted(folder, tmp_path):
    settings = {"prompts": {"query": "mole ", "passage": "cat "}, "default_prompt_name": "query"}
    copy = shutil.copytree(folder, tmp_path / "prompted")
    (copy / "config_sentence_transformers.json").write_text(
        json.dumps(settings | {"truncate_dim": 5})
    )
    return copy


def test_prompts_and_truncate_dim_are_followed_and_saved(folder, prompted, command, tmp_path):
    plain, model = (TextEmbedder.from_pretrained(x, jit_compile=False) for x in (folder, prompted))
    query, passage = plain.predict(["mole the ox", "cat the ox"], verbose=0)[:, None, :5]
    np.testing.assert_allclose(model(["the ox"]), query, atol=1e-5)
    model.save_pretrained(tmp_path / "saved")
    model.save(tmp_path / "saved.keras")
    again = TextEmbedder.from_pretrained(tmp_path / "saved", jit_compile=False)
    assert again.sentence_modules == model.sentence_modules
    np.testing.assert_allclose(again.predict(["the ox"], 0, prompt="cat "), passage, atol=1e-5)
    (tmp_path / "in.txt").write_text("the ox")
    line = f"embed --init_checkpoint={tmp_path}/saved.keras --input_file={tmp_path}/in.txt"
    command(f"{line} --prompt_name=passage --output_file={tmp_path}/out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), passage, atol=1e-5)
    assert "no prompt named 'other', only" in command(f"{line} --prompt_name=other", 1)
    save_pretrained(model.network, tmp_path / "saved")
    assert not (tmp_path / "saved/modules.json").exists()


def test_white_space_reaches_the_tokenizer_and_each_window_has_the_prompt(prompted):
    model, texts = TextEmbedder.from_pretrained(prompted), []
    encode = model.vocabulary.encode
    model.vocabulary.encode = lambda text: texts.append(text) or encode(text)
    [record] = Rows.of([f" {TEXTS[1]}\n"], None, ["text"])
    windows, _ = model.task.encode(record, model.vocabulary)
    assert f"mole  {TEXTS[1]}\n" in texts and len(windows) > 1
    start = [65, *encode("mole")]
    assert all(ids[: len(start)] == start for ids, _ in windows)
    assert sum(sum(mask) for _, mask in windows) == len(encode(texts[-1])) + 2


@pytest.mark.slow
@pytest.mark.interop
@pytest.mark.parametrize("modes", [["max", "mean"], ["mean", "max"]])
def test_sentence_transformers_reads_a_saved_embedder(prompted, tmp_path, modes):
    library = pytest.importorskip("sentence_transformers")
    pooling = {"pooling_mode": modes, "include_prompt": modes[0] == "max"}
    (prompted / "pool/config.json").write_text(json.dumps(pooling))
    model = TextEmbedder.from_pretrained(prompted, max_encoder_length=16)
    model.save_pretrained(tmp_path / "saved")
    theirs = library.SentenceTransformer(str(tmp_path / "saved")).encode(["the ox", " cat "])
    np.testing.assert_allclose(model(["the ox", " cat "]), theirs, atol=1e-5)


def test_each_passage_of_each_file_has_its_offsets_and_its_own_vector(prompted, command, tmp_path):
    (prompted / "sentence_bert_config.json").write_text(
        json.dumps({"max_seq_length": 8, "do_lower_case": True})
    )
    texts = {"a.txt": "İ ox", "more/b.md": "THE cat\r\nox " * 4 + "mole"}
    for name, text in texts.items():
        (path := tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())
    line = f"embed --init_checkpoint={prompted} --input_file={tmp_path}/in --passages"
    assert "not 64" in command(f"{line} --output_file={tmp_path}/out.npy --max_encoder_length=64")
    rows = list(map(json.loads, (tmp_path / "out.ids.jsonl").read_text().splitlines()))
    vectors, model = np.load(tmp_path / "out.npy"), TextEmbedder.from_pretrained(prompted)
    for name, text in texts.items():
        spans = [(row["start"], row["end"]) for row in rows if row["id"] == name]
        assert spans == [(x["start"], x["end"]) for x in model.passages([text], verbose=0)[0]]
        assert (spans[0][0], spans[-1][1]) == (0, len(text))
    parts = [text[start:end] for start, end in spans]
    assert len(parts) > 2 and len(vectors) == len(rows)
    np.testing.assert_allclose(vectors[-len(parts) :], model.predict(parts, 0), atol=1e-5)
