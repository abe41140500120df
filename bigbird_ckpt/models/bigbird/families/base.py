"""What the families that run on BigBird's layers have in common."""

from typing import Any

import numpy as np

from bigbird_ckpt.config.model import BigBirdConfig
from bigbird_ckpt.functional.primitives import activation_config, get_activation
from bigbird_ckpt.models.family import (
    CLASSIFIER,
    NO_HEAD,
    PRETRAINING,
    WORDS,
    Family,
    Json,
    Readers,
    oriented,
    refuse_export,
)

_POSITIONS = ("embeddings/position_embeddings", "embeddings/decoder_position_embeddings")
_TOKEN_TYPES, LOGITS_BIAS = "embeddings/token_type_embeddings", "logits_bias"


class BigBirdFamily(Family[BigBirdConfig]):
    """A family whose layers are attention and a feed-forward, after a table of positions."""

    architecture = "bigbird"

    def position_offset(self, pad_id: int) -> int:
        """Returns the number of rows that come before the first token's in a position table."""
        return 0

    def translated(self, params: Json, config: Json, origin: str) -> dict[str, Any]:
        return {"attention_rules": "huggingface"}

    def exported_values(self, config: BigBirdConfig) -> dict[str, Any]:
        return vars(config) | {
            "num_decoder_layers": config.decoder_layers,
            "attention_type": config.attention_type.replace("simulated", "block"),
            "type_vocab_size": config.type_vocab_size or 2,  # with a table of zeros
        }

    def stated_shape(self, config: BigBirdConfig, path: str) -> tuple[int, ...]:
        width = config.hidden_size
        positions = config.max_position_embeddings + self.position_offset(config.pad_id)
        rows = {WORDS: config.vocab_size, _TOKEN_TYPES: config.type_vocab_size}
        if path.startswith("embeddings/"):
            return rows.get(path, positions), width
        outputs = config.intermediate_size if "/intermediate/dense/" in path else width
        contracts = "/output/dense/" in path and "/attention/" not in path
        inputs = config.intermediate_size if contracts else width
        return (outputs, inputs) if path.endswith("/kernel") else (outputs,)

    def loaded(
        self, config: BigBirdConfig, path: str, value: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        if path in _POSITIONS:
            # Repeating the table keeps what it has learned about neighbours (Beltagy et al., 2020).
            used = value[self.position_offset(config.pad_id) :]
            return np.resize(used, (shape[0], *value.shape[1:]))
        return value.reshape(-1) if path == LOGITS_BIAS else oriented(path, value)

    def exported(self, config: BigBirdConfig, path: str, readers: Readers) -> np.ndarray:
        """Our model may lack biases and token types. Zeros stand in for them."""
        if (stored := self.model_path(path, readers)) in readers:
            value = readers[stored]()
        else:
            value = np.zeros(self._absent_shape(config, path, readers), np.float32)
        if path in _POSITIONS:
            return np.pad(value, [(self.position_offset(config.pad_id), 0), (0, 0)])
        return value[None] if path == LOGITS_BIAS else oriented(path, value)

    def _absent_shape(self, config: BigBirdConfig, path: str, readers: Readers) -> tuple[int, ...]:
        tables = {_TOKEN_TYPES: (2, config.hidden_size), LOGITS_BIAS: (config.vocab_size,)}
        kernel = self.model_path(f"{path.removesuffix('bias')}kernel", readers)
        return tables.get(path) or readers[kernel]().shape[1:]

    def model_path(self, path: str, readers: Readers) -> str:
        """A decoder may share the encoder's weights."""
        shared = path.replace("decoder/", "encoder/", 1).replace("decoder_position", "position")
        return shared if path not in readers and shared in readers else path

    def check_export(self, config: BigBirdConfig, head: str) -> None:
        has_pooler = head == NO_HEAD and self.pooler_names(config, "")
        if not (has_pooler or head in (CLASSIFIER, PRETRAINING)):
            return
        if config.pooling != "first":
            refuse_export("whose heads read the first token. Train with --pooling=first")
        wanted = self.pooler_activation(config, head)
        if get_activation(config.pooler_act) is not get_activation(wanted):
            refuse_export(
                f"whose {self.class_name}{head} needs training with "
                f"--pooler_act={activation_config(wanted)}"
            )
