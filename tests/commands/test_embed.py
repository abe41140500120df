import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from pyarrow import parquet

from bigbird_ckpt import TextEmbedder, from_pretrained, load_vocabulary, save_pretrained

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
    ],
)
def test_what_is_not_followed_is_refused(folder, tmp_path, name, content, message):
    (shutil.copytree(folder, tmp_path / "copy") / name).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        TextEmbedder.from_pretrained(tmp_path / "copy")
