import json
import shutil
from pathlib import Path

import keras
import pytest

from bigbird_ckpt import BertModel
from bigbird_ckpt.layers.base import Dense, LayerNorm, ScopedLayer
from bigbird_ckpt.pretrained.loading import load_source
from bigbird_ckpt.pretrained.sources import open_source

MODELS = Path(__file__).parents[1] / "fixtures/huggingface"


@pytest.fixture
def copied(tmp_path):
    """Copies a small model, with changes to its `config.json`."""

    def copy(name, **changes):
        folder = shutil.copytree(MODELS / name, tmp_path / name, dirs_exist_ok=True)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return copy


class TokenModel(ScopedLayer):
    """An encoder with a dense layer over each token, and perhaps BigBird's feed-forward before."""

    def __init__(self, params, layer, outputs, qa_feed_forward=False):
        super().__init__()
        self.bert = BertModel(params)
        config, self.expand = self.bert.config, None
        width, inner, path = config.hidden_size, config.intermediate_size, "bert/qa_classifier"
        if qa_feed_forward:
            act = self.bert.encoder.encoder_layers[0].activation
            self.expand = Dense(width, inner, 0.5, True, act, name=f"{path}/intermediate/dense")
            self.contract = Dense(inner, width, 0.5, name=f"{path}/output/dense")
            self.norm = LayerNorm(width, config.layer_norm_epsilon, name=f"{path}/output/LayerNorm")
        self.last = Dense(width, outputs, 0.5, name=f"bert/{layer}")

    def call(self, ids, token_type_ids=None):
        x = self.bert(ids, token_type_ids)[0]
        return self.last(self.norm(x + self.contract(self.expand(x))) if self.expand else x)


@pytest.fixture(scope="session")
def token_model():
    """Loads a folder into a model whose last layer is "tagger" or "qa_outputs"."""

    def load(folder, layer, **changes) -> keras.layers.Layer:
        source = open_source(folder)
        own = source.task_params.get(layer, {})
        params = {**source.params, "max_encoder_length": 64, **own, **changes}
        model = TokenModel(params, layer, own.get("num_labels", 2), own.get("qa_feed_forward"))
        load_source(model, source)
        return model

    return load
