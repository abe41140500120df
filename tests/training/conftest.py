import json
import random

import pytest

from bigbird_ckpt.text.vocabulary import Vocabulary


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings under which any task trains for ten steps on 13 examples of unequal lengths."""
    folder, rng = tmp_path_factory.mktemp("data"), random.Random(0)

    def text(most):
        return " ".join(rng.choices(["cat", "dog", "fox", "eel", "gnu"], k=rng.randint(2, most)))

    for split, count in (("train", 13), ("test", 7), ("validation", 7)):
        examples = (
            {"text": text(20), "label": i % 2, "document": text(20), "summary": text(6)}
            for i in range(count)
        )
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, examples)))
    (folder / "vocab.model").write_bytes(Vocabulary.train([text(99)] * 9, 512).serialized)
    return {
        "data_dir": str(folder),
        "vocab_model_file": str(folder / "vocab.model"),
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
        "max_encoder_length": 16,
        "max_position_embeddings": 16,
        "cut_documents": True,  # so that a batch is one pass
        "initializer_range": 0.2,
        "train_batch_size": 4,
        "eval_batch_size": 3,
        "optimizer": "Adam",
        "optimizer_epsilon": 1e-3,  # or Adam would blow the rounding of zero gradients up
        "learning_rate": 0.01,
        "num_warmup_steps": 2,
        "num_train_steps": 10,
        "save_checkpoints_steps": 5,
        "jit_compile": False,
    }
