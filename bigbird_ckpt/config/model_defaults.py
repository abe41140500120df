"""The `params` of a model whose user gives none."""

from typing import Any


def get_default_config() -> dict[str, Any]:
    """Returns the `params` of a base-size model, ready for `BertModel`."""
    return {
        "attention_probs_dropout_prob": 0.1,
        "attention_type": "block_sparse",
        "block_size": 16,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "hidden_size": 768,
        "initializer_range": 0.02,
        "intermediate_size": 3072,
        "max_encoder_length": 1024,
        "max_position_embeddings": 4096,
        "norm_type": "postnorm",
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "num_rand_blocks": 3,
        "rescale_embedding": False,
        "scope": "bert",
        "type_vocab_size": 2,
        "use_bias": True,
        "use_gradient_checkpointing": False,
        "vocab_size": 50358,
        # Sequence to sequence
        "alpha": 0.7,
        "beam_size": 5,
        "couple_encoder_decoder": False,
        "label_smoothing": 0.1,
        "max_decoder_length": 64,
        # Optimizer
        "optimizer_beta1": 0.9,
        "optimizer_beta2": 0.999,
        "optimizer_epsilon": 1e-6,
        "weight_decay_rate": 0.01,
        # TPU
        "gcp_project": None,
        "iterations_per_loop": "1000",
        "master": None,
        "num_tpu_cores": 8,
        "tpu_job_name": None,
        "tpu_name": None,
        "tpu_zone": None,
        "use_tpu": False,
    }
