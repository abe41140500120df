"""`bigbird-ckpt demo`: the main job from start to end, with nothing to download."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bigbird_ckpt.classifier import run_classifier
from bigbird_ckpt.commands import demo_corpus, demo_memory
from bigbird_ckpt.commands.train import table
from bigbird_ckpt.config.commands import DemoSettings
from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.core import flags
from bigbird_ckpt.files.paths import local_path

SETTINGS = {
    "max_encoder_length": 4096,
    "block_size": 64,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.1,
    "rescale_embedding": True,
    "vocab_size": 4000,
    "num_labels": len(demo_corpus.PACKAGES),
    "use_gradient_checkpointing": True,
    "cut_documents": True,
    "train_batch_size": 4,
    "eval_batch_size": 4,
    "optimizer": "Adam",
    "learning_rate": 2e-3,
    "num_train_steps": 160,
    "num_warmup_steps": 10,
    "do_eval": True,
}


def run(params: Params) -> None:
    """Runs the demo in `output_dir`, or in a temporary folder if that is unset."""
    # Left to itself TensorFlow reserves a whole GPU, and the measuring processes would get none.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if output_dir := DemoSettings.from_params(params).output_dir:
        _run_in(local_path(output_dir, "output_dir"))
    else:
        with tempfile.TemporaryDirectory(prefix="bigbird-demo-") as folder:
            _run_in(Path(folder))


def _run_in(folder: Path) -> None:
    data_dir = folder / "demo_data"
    params = flags.defaults() | SETTINGS | {"data_dir": str(data_dir), "output_dir": str(folder)}
    settings = Settings.from_params(params, "classifier")
    model = settings.model
    print(
        f"Which package is this source file from: {', '.join(demo_corpus.PACKAGES)}?\n"
        f"BigBird with {model.num_hidden_layers} layers of width {model.hidden_size} "
        f"learns it from scratch, at {model.max_encoder_length} tokens.\n",
        flush=True,
    )
    demo_corpus.write_corpus(data_dir)
    results = run_classifier.run(params)
    assert results is not None
    print(table("package", results["classes"]))
    print(
        f"\nAccuracy on {results['examples']} documents from unseen files: "
        f"{results['accuracy']:.1%} "
        f"(the commonest class alone: {results['baseline_accuracy']:.1%})\n\n"
        f"Memory of a forward and backward pass over {settings.optimizer.train_batch_size} x "
        f"{model.max_encoder_length} tokens, beyond weights and gradients:",
        flush=True,
    )
    cases = [params | {"use_gradient_checkpointing": flag} for flag in (False, True)]
    with ThreadPoolExecutor() as pool:
        off, on = pool.map(demo_memory.measure, cases)
    print(f"  use_gradient_checkpointing=False {off / 2**20:5.0f} MiB")
    print(f"  use_gradient_checkpointing=True  {on / 2**20:5.0f} MiB")
    if on > 0:
        print(f"  Off needs {off / on:.1f} times the memory of on.")
