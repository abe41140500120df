"""PEFT loads our adapters, and gives our outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bigbird_ckpt import from_pretrained, save_adapter, save_pretrained

FIXTURES = Path(__file__).parents[1] / "fixtures/huggingface"
IDS = np.random.default_rng(0).integers(5, 30, (2, 12))


def test_a_model_without_adapters_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no adapters to write"):
        save_adapter(from_pretrained(FIXTURES / "bert"), tmp_path)


def trained(name, task, **flags):
    model, rng = (
        from_pretrained(FIXTURES / name, task, lora_rank=2, **flags),
        np.random.default_rng(0),
    )
    for weight in model.trainable_weights:
        weight.assign_add(rng.normal(0, 0.2, weight.shape))
    return model


def test_exports_replace_each_other_and_load_wherever_they_are_moved(tmp_path, assert_same):
    model, folder = trained("bert", "classifier"), tmp_path / "peft"
    save_adapter(model, folder)
    notes = [folder / "notes.txt", folder / "base/notes.txt"]
    for note in notes:
        note.write_text("mine")
    for _ in range(2):
        save_adapter(model, folder)
    assert [note.read_text() for note in notes] == ["mine"] * 2 and len([*tmp_path.iterdir()]) == 1
    folder = folder.rename(tmp_path / "moved")
    assert_same(from_pretrained(folder, "classifier")(IDS)[1], model(IDS)[1])
    for file in folder.glob("adapter_*"):  # beside the weights, as `transformers` also reads it
        shutil.copy(file, folder / "base")
    assert_same(from_pretrained(folder / "base", "classifier")(IDS)[1], model(IDS)[1])
    with pytest.raises(ValueError, match="holds a whole model"):
        save_adapter(model, folder / "base")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3', so it cannot be merged"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"base_model_name_or_path": "/gone/model"}, "adapter of the model '/gone/model'"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, changes, message):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | changes))
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.interop
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bert", {"use_rslora": True, "rank_pattern": {"value": 3}, "alpha_pattern": {"query": 5}}),
        ("bert", {"target_modules": ["key", "word_embeddings"], "bias": "all"}),
        ("roberta", {"use_dora": True}),
        ("distilbert", {"target_modules": "all-linear"}),
        ("modernbert", {"target_modules": ["Wqkv", "Wo"], "modules_to_save": ["head"]}),
        ("tagger", {}),  # whose head the adapter replaces
    ],
)
def test_an_adapter_of_peft_gives_its_outputs(tmp_path, name, options):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(FIXTURES / name)
    if name == "tagger":  # a model with no pooler of its own
        options = {"modules_to_save": ["pooler"]}
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, **options)).eval()
    for weight in theirs.parameters():
        weight.data += 0.3 * weight.requires_grad * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    expected = theirs(input_ids=torch.tensor(IDS)).logits.detach().log_softmax(-1)
    np.testing.assert_allclose(from_pretrained(tmp_path, "classifier")(IDS)[1], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.interop
@pytest.mark.parametrize(
    ("task", "kind", "flags"),
    [
        ("answering", "QuestionAnswering", {}),
        ("answering", "QuestionAnswering", {"qa_feed_forward": True}),
        ("tagging", "TokenClassification", {"tag_names": ["O", "B-X"]}),
    ],
)
def test_peft_loads_a_stretched_model_with_a_head_on_tokens(tmp_path, task, kind, flags):
    peft, torch = map(pytest.importorskip, ("peft", "torch"))
    model = trained(
        "bert", task, max_encoder_length=256, block_size=8, layer_norm_epsilon=1e-12, **flags
    )
    ids = np.random.default_rng(0).integers(5, 30, (1, 256))
    save_adapter(model, tmp_path)
    np.testing.assert_allclose(from_pretrained(tmp_path, task)(ids), model(ids), atol=1e-4)
    theirs = getattr(peft, f"AutoPeftModelFor{kind}").from_pretrained(tmp_path).eval()
    if task == "tagging":
        logits = theirs(input_ids=torch.tensor(ids)).logits
    else:  # BigBird's class there gives the question no score, so the question is one token long
        types, question = torch.zeros(1, 256, dtype=int), torch.tensor([[1]])
        # PEFT's outermost class would drop the token types.
        outputs = theirs.base_model(
            torch.tensor(ids), token_type_ids=types, question_lengths=question
        )
        logits = torch.stack([outputs.start_logits, outputs.end_logits], -1)
    np.testing.assert_allclose(logits.detach()[:, 1:], model(ids)[:, 1:], atol=1e-4)


@pytest.mark.slow
@pytest.mark.interop
@pytest.mark.parametrize(
    ("name", "task", "flags"),
    [
        ("bert", "classifier", {}),
        ("modernbert", "classifier", {"lora_targets": "all"}),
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
