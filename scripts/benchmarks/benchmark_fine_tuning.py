"""Compares the fine-tuning defaults with other rates, and with Hugging Face's trainer.

It reads a training file in JSON Lines, with `text` and `label`, and validates on a part of it.
Each run prints one line of JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

EPOCHS = 3  # as in the README, and the default of Hugging Face's trainer
Split = tuple[list[str], list[int]]


def read_splits(arguments: argparse.Namespace) -> tuple[Split, Split]:
    """Returns the file's first examples for training, and its last for validation."""
    rows = [json.loads(line) for line in arguments.file.read_text("utf-8").splitlines()]
    if arguments.train + arguments.validate > len(rows):
        raise SystemExit(f"{arguments.file} has only {len(rows)} examples.")
    texts = [" ".join(row["text"].split()[-arguments.last_words :]) for row in rows]
    labels = [row["label"] for row in rows]
    train, validation = slice(arguments.train), slice(-arguments.validate, None)
    return (texts[train], labels[train]), (texts[validation], labels[validation])


def ours(
    name: str, train: Split, texts: list[str], length: int, seed: int, rate: float | None
) -> np.ndarray:
    import keras

    import bigbird_ckpt

    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    flags = {"learning_rate": rate} if rate else {}
    model = bigbird_ckpt.TextClassifier.from_pretrained(
        name,
        max_encoder_length=length,
        num_labels=len(set(train[1])),
        seed=seed,
        cut_documents=True,
        **flags,
    )
    model.fit(*train, epochs=EPOCHS, verbose=0)
    return model.predict(texts, verbose=0)


def hugging_face(name: str, train: Split, texts: list[str], length: int, seed: int) -> np.ndarray:
    import transformers

    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(set(train[1]))
    )

    def encode(text: str) -> dict:
        return dict(tokenizer(text, truncation=True, max_length=length))

    examples = [encode(text) | {"label": label} for text, label in zip(*train, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, seed=seed, save_strategy="no", disable_tqdm=True
        )
        trainer = transformers.Trainer(
            model, options, train_dataset=examples, processing_class=tokenizer
        )
        trainer.train()
        return trainer.predict([encode(text) for text in texts]).predictions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--hugging-face", action="store_true", help="use its trainer, not ours")
    parser.add_argument("--rate", type=float, help="our learning rate, in place of the default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--train", type=int, default=240, help="examples to train on")
    parser.add_argument("--validate", type=int, default=216, help="examples to score")
    parser.add_argument("--last-words", type=int, default=50, help="words kept of each text")
    parser.add_argument("--length", type=int, default=64, help="tokens")
    arguments = parser.parse_args()
    train, (texts, labels) = read_splits(arguments)
    for seed in arguments.seeds:
        shared = (arguments.model, train, texts, arguments.length, seed)
        scores = hugging_face(*shared) if arguments.hugging_face else ours(*shared, arguments.rate)
        accuracy = float(np.mean(scores.argmax(-1) == labels))
        result = vars(arguments) | {"seeds": [seed], "accuracy": accuracy}
        print(json.dumps(result, default=str), flush=True)


if __name__ == "__main__":
    main()
