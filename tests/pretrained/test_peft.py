"""PEFT loads our adapters, and gives our outputs."""

from pathlib import Path

import numpy as np
import pytest

from bigbird_ckpt import from_pretrained, save_adapter, save_pretrained

FIXTURES = Path(__file__).parents[1] / "fixtures/huggingface"


def test_a_model_without_adapters_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no adapters to write"):
        save_adapter(from_pretrained(FIXTURES / "bert"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "flags"),
    [
        ("bert", "classifier", {}),
        ("roberta", "classifier", {"lora_targets": "all", "lora_alpha": 3.0}),
        (
            "bert",
            "classifier",
            {"max_encoder_length": 256, "block_size": 8, "pooler_act": "gelu_erf"},
        ),
        ("bigbird_pegasus", "summarization", {"lora_targets": "all", "max_decoder_length": 4}),
    ],
)
def test_peft_and_the_merged_export_give_our_outputs(tmp_path, name, task, flags):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    model, rng = (
        from_pretrained(FIXTURES / name, task, lora_rank=2, **flags),
        np.random.default_rng(0),
    )
    ids = rng.integers(5, 30, (2, flags.get("max_encoder_length", 12)))

    def ours():
        return model(ids)[1] if task == "classifier" else model(ids, ids[:, :4])[0][1]

    before = ours()
    for weight in model.trainable_weights:
        weight.assign_add(rng.normal(0, 0.2, weight.shape))
    save_adapter(model, tmp_path / "peft")
    save_pretrained(model, tmp_path / "merged")
    kind = "SequenceClassification" if task == "classifier" else "Seq2SeqLM"
    adapted = getattr(peft, f"AutoPeftModelFor{kind}").from_pretrained(tmp_path / "peft")
    merged = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(tmp_path / "merged")
    inputs = {"input_ids": torch.tensor(ids)}
    if task != "classifier":
        inputs["decoder_input_ids"] = torch.tensor(
            model.get_inputs_from_targets(ids[:, :4]).numpy()
        )
    for theirs in (adapted, merged):
        logits = theirs.eval()(**inputs).logits.detach()
        np.testing.assert_allclose(
            logits.log_softmax(-1) if task == "classifier" else logits, ours(), atol=1e-4
        )
    assert np.abs(ours() - before).max() > 0.01
