"""Padding that a Keras mask marks changes no real token."""

import keras
import numpy as np
import pytest

from bigbird_ckpt.core import attention, decoder, encoder

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
PARAMS = SIZES | {"num_hidden_layers": 1, "attention_type": "original_full"}
SPARSE = {"num_rand_blocks": 0, "from_seq_length": 12, "to_seq_length": 12}
SPARSE |= {"from_block_size": 2, "to_block_size": 2}
ALL_PAIRS = np.ones((1, 1, 12, 12), "float32")


def heads(kind, **options):
    return attention.MultiHeadedAttentionLayer(kind, 2, 4, initializer_range=0.5, **options)


CALLS = {
    "full": lambda x: heads("original_full")(x, x),
    "beside a mask of pairs": lambda x: heads("original_full")(x, x, [ALL_PAIRS]),
    "sparse": lambda x: heads("block_sparse", **SPARSE)(x, x),
    "encoder layer": lambda x: encoder.PostnormEncoderLayer("original_full", **SIZES)(x),
    "with pairs": lambda x: encoder.PrenormEncoderLayer("original_full", **SIZES)(x, ALL_PAIRS),
    "encoder": lambda x: encoder.EncoderStack(PARAMS)(x),
    "decoder layer": lambda x: decoder.PrenormDecoderLayer(**SIZES)(x, x),
    "decoder": lambda x: decoder.DecoderStack(PARAMS)(x, None, x),
}


@pytest.mark.filterwarnings("error:.*does not support masking")
@pytest.mark.parametrize("name", CALLS)
def test_the_vector_of_padding_does_not_matter(name):
    ids, embedding = keras.Input([12], dtype="int32"), keras.layers.Embedding(9, 8, mask_zero=True)
    model, row = keras.Model(ids, CALLS[name](embedding(ids))), np.array([[*range(1, 8), *[0] * 5]])
    before = model(row)
    embedding.embeddings.assign(embedding.embeddings + np.outer(np.arange(9) == 0, np.arange(8)))
    np.testing.assert_allclose(model(row)[:, :7], before[:, :7], atol=1e-6)
    np.testing.assert_array_equal(before._keras_mask, row > 0)
