"""Beside `transformers` itself. These need that extra, and download 1 GB of models."""

import json
from pathlib import Path

import numpy as np
import pytest

from bigbird_ckpt import cli, from_pretrained, load_vocabulary, save_pretrained
from bigbird_ckpt.training.task import task_class

pytestmark = pytest.mark.slow
MODELS = Path(__file__).parents[1] / "fixtures/huggingface"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A naïve café owner's résumé, in Zürich; it cost €12.50!  Twice.\n" * 9,
    "東京は晴れです。 Привет, мир! مرحبا بالعالم 안녕하세요 नमस्ते 🙂",
]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("name", [MINI, "google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_published_models(transformers, name):
    tokenizer, vocabulary = transformers.AutoTokenizer.from_pretrained(name), load_vocabulary(name)
    first, last = vocabulary.special("cls"), vocabulary.special("sep")
    assert [[first, *vocabulary.encode(text), last] for text in TEXTS] == tokenizer(TEXTS).input_ids
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state.detach()
    ours = from_pretrained(name, max_encoder_length=256)(batch.input_ids.numpy())[0]
    real = batch.attention_mask.numpy() > 0
    error = abs(ours.numpy()[:, : real.shape[1]] - theirs.numpy())[real].max()
    print(f"{name}: largest difference {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("name", ["bert", "roberta", "big_bird"])
@pytest.mark.parametrize("task", [None, "classifier", "pretraining"])
def test_exported_encoders(transformers, torch, tmp_path, assert_same, name, task):
    model = from_pretrained(MODELS / name, task)
    save_pretrained(model, tmp_path)
    [kind] = json.loads((tmp_path / "config.json").read_text())["architectures"]
    theirs, report = getattr(transformers, kind).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    expected = np.load(MODELS / name / "expected.npz")
    ids, real = expected["ids"], expected["mask"]
    result = theirs(torch.tensor(ids), torch.tensor(real).long(), output_hidden_states=True)
    assert_same(result.hidden_states[-1].detach().numpy()[real], expected["hidden"][real], 1e-4)
    if task == "classifier":
        assert_same(result.logits.log_softmax(-1).detach().numpy(), model(ids)[1], 1e-4)
    if task == "pretraining":
        places = np.tile(np.arange(9, dtype="int32"), (3, 1))
        ours = task_class(task)({}).serve(model, ids, np.zeros_like(ids), places)["pred_ids"]
        assert result[0].argmax(-1)[:, :9].tolist() == ours.numpy().tolist()


def test_an_exported_pegasus(transformers, torch, tmp_path, assert_same):
    save_pretrained(from_pretrained(MODELS / "bigbird_pegasus"), tmp_path)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = np.load(MODELS / "bigbird_pegasus/expected.npz")
    ids, real, targets = (torch.tensor(expected[k]).long() for k in ("ids", "mask", "targets"))
    logits = theirs(ids, real, labels=targets).logits
    assert_same(logits.log_softmax(-1).detach().numpy(), expected["log_probs"], 1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        f"--init_checkpoint={MINI} --num_frozen_layers=5 --learning_rate=1e-3",
        "--hidden_size=16 --intermediate_size=16 --num_attention_heads=2 --num_hidden_layers=1 "
        "--vocab_size=512 --attention_rules=huggingface --pooler_act=gelu --initializer_range=0.3",
    ],
    ids=["pretrained", "from nothing"],
)
def test_a_long_classifier_goes_back_with_its_tokenizer(transformers, tmp_path, assert_same, flags):
    data, run = tmp_path / "train.jsonl", tmp_path / "run"
    examples = zip([TEXTS[0] * 3, "A café owner."], ["long", "short"], strict=True)
    texts = dict(examples)
    data.write_text("\n".join(json.dumps({"text": t, "label": n}) for t, n in texts.items()))
    flags += f" --data_dir={tmp_path} --output_dir={run} --max_encoder_length=1024"
    flags += " --train_batch_size=2 --num_train_steps=2 --num_warmup_steps=0"
    flags += " --use_gradient_checkpointing --do_export --export_format=huggingface"
    assert cli.main(["classify", *flags.split()]) == 0
    files = [f"--run_dir={run}", f"--input_file={data}", f"--output_file={tmp_path / 'out'}"]
    assert cli.main(["predict", *files]) == 0
    ours = [json.loads(x)["probabilities"] for x in (tmp_path / "out").read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "huggingface")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "huggingface")
    batch = tokenizer(list(texts), padding="max_length", truncation=True, return_tensors="pt")
    assert_same(model(**batch).logits.softmax(-1).detach().numpy(), np.array(ours), 1e-4)
    assert model.config.id2label == {0: "long", 1: "short"}
    vocabulary = load_vocabulary(run)
    expected = [vocabulary.encode(text) for text in TEXTS]
    assert tokenizer(TEXTS, add_special_tokens=False).input_ids == expected
