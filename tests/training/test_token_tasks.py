"""Policies, micro-batches and layouts leave the updates of the tasks over tokens as they are."""

import json

import pytest

from bigbird_ckpt.training import trainer
from bigbird_ckpt.training.task import task_class

pytestmark = pytest.mark.slow
TEXTS = [("dog fox " * count + "cat eel", 8 * count) for count in range(9)]
ROWS = [
    {
        "question": "gnu",
        "context": text,
        "answers": "cat",
        "text": text,
        "spans": [[at, at + 3, "A"]],
    }
    for text, at in TEXTS
]


@pytest.mark.parametrize("task", ["answering", "tagging"])
def test_the_weights_and_scores_stay(tiny, tmp_path, state_of, recomputations, assert_same, task):
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, ROWS)))

    def run(name, **flags):
        flags |= {"data_dir": str(tmp_path / "all.jsonl"), "output_dir": str(tmp_path / name)}
        results = trainer.run(
            task_class(task), tiny | {"num_train_steps": 3, "do_eval": True} | flags
        )
        return results["loss"], state_of(tmp_path / name)

    plain = run("plain")
    assert_same(run("tiled", use_gradient_checkpointing=True, micro_batch_size=2), plain, 1e-4)
    assert recomputations
    if task == "answering":  # both have the same encoder
        ranks = {"tensor_parallel_size": 2, "num_cpu_devices": 2, "recompute_granularity": "full"}
        assert_same(run("ranks", **ranks), plain, 1e-4)
    assert_same(run("half", precision="mixed_bfloat16")[0], plain[0], 0.05)
