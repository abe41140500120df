"""Beside `transformers` itself. Those marked `published` download 5 GB of models."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from bigbird_ckpt import cli, from_pretrained, load_vocabulary, save_pretrained
from bigbird_ckpt.models.backbone import backbone_of
from bigbird_ckpt.pretrained.huggingface.hub_tokenizers import write_tokenizer
from bigbird_ckpt.pretrained.loading import load_source
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.tasks.summarization.inputs import TextRules, decode
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import task_class

pytestmark = pytest.mark.slow
MODELS = Path(__file__).parents[1] / "fixtures/huggingface"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
SPELLED = "a <pad> c </s> d [PAD] [SEP]"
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


@pytest.mark.parametrize(
    "name",
    [
        MINI,
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-cased-distilled-squad",
        "dslim/bert-base-NER",
        "answerdotai/ModernBERT-base",
    ],
)
@pytest.mark.published
def test_published_encoders(transformers, tmp_path, name):
    tokenizer, vocabulary = transformers.AutoTokenizer.from_pretrained(name), load_vocabulary(name)
    assert_same_tokens(vocabulary, tokenizer)
    assert vocabulary.special("pad") not in vocabulary.encode(SPELLED)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state.detach()
    model = from_pretrained(name, max_encoder_length=256)
    real = batch.attention_mask.numpy() > 0
    errors = abs(model(batch.input_ids.numpy())[0].numpy() - theirs.numpy())
    if "ModernBERT" in name:  # Its entries reach 30, where their own two attentions differ by 1e-4.
        errors /= np.maximum(abs(theirs.numpy()), 1)
    error = errors[real].max()
    print(f"{name}: largest difference {error:.1e}")
    assert error < 1e-4
    write_tokenizer(vocabulary, tmp_path, model.params, False, model.config.type_vocab_size > 1)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_same_tokens(vocabulary, exported)
    assert exported(SPELLED, add_special_tokens=False).input_ids == vocabulary.encode(SPELLED)


def assert_same_tokens(vocabulary, tokenizer):
    first, last = vocabulary.special("cls"), vocabulary.special("sep")
    assert [[first, *vocabulary.encode(text), last] for text in TEXTS] == tokenizer(TEXTS).input_ids
    pair = tokenizer(*TEXTS, truncation=True, max_length=50, return_token_type_ids=True)
    assert vocabulary.encode_pair(*TEXTS, 50) == (pair.input_ids, pair.token_type_ids, True)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("FacebookAI/xlm-roberta-base", ["sentencepiece.bpe.model"]),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]),
        (MINI, ["vocab.txt"]),
    ],
)
@pytest.mark.published
def test_older_tokenizer_folders(transformers, tmp_path, name, files):
    for file in ("config.json", *files):
        shutil.copy(huggingface_hub.hf_hub_download(name, file), tmp_path)
    assert_same_tokens(load_vocabulary(tmp_path), transformers.AutoTokenizer.from_pretrained(name))


@pytest.mark.published
def test_bart_writes_the_summary_that_transformers_writes(transformers):
    name, text = "facebook/bart-large-cnn", " ".join(json.__doc__.split()[:150])
    vocabulary, tokenizer = load_vocabulary(name), transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(text, return_tensors="pt")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    expected = theirs.generate(**batch)[0]
    hidden = theirs.model.encoder(**batch).last_hidden_state.detach().numpy()
    del theirs
    model = from_pretrained(name)
    ids, _ = TextRules(None, model.params["text_rules"]).document_ids(text, vocabulary, 1024)
    assert ids == batch.input_ids[0].tolist()
    (_, _, written), ours = model(np.array([ids]), np.array([[0, 2]]))
    print(f"{name}: largest difference {abs(ours - hidden).numpy().max():.1e}")
    np.testing.assert_allclose(ours, hidden, atol=1e-4)
    assert written[0, : len(expected) - 1].numpy().tolist() == expected[1:].tolist()
    assert decode(written[0], vocabulary, None) == tokenizer.decode(
        expected, skip_special_tokens=True
    )


def exported(transformers, model, folder):
    save_pretrained(model, folder)
    [kind] = json.loads((folder / "config.json").read_text())["architectures"]
    theirs, report = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return theirs.requires_grad_(False)


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "big_bird"])
@pytest.mark.parametrize("length", [64, 1024])
@pytest.mark.parametrize("task", [None, "classifier", "pretraining", "tagging", "answering"])
@pytest.mark.interop
def test_exported_encoders(transformers, torch, tmp_path, assert_same, name, length, task):
    """At 1024 tokens each has become a BigBird."""
    changes = {"max_encoder_length": length, "layer_norm_epsilon": 1e-12}
    if length > 64:
        changes |= {"attention_type": "block_sparse", "max_position_embeddings": length}
        changes |= {"hidden_act": "gelu", "pooler_act": "gelu" if task == "classifier" else "tanh"}
    model = from_pretrained(MODELS / name, task, **changes)
    ids = np.random.default_rng(0).integers(4, 40, (1, length - 9), np.int32)
    options = {"question_lengths": torch.zeros(1, 1)} if task == "answering" else {}
    theirs = exported(transformers, model, tmp_path)
    if theirs.config.model_type == "big_bird":
        options["token_type_ids"] = torch.zeros(ids.shape, dtype=torch.long)
    result = theirs(torch.tensor(ids), **options if "token_type_ids" in options else {})
    padded = np.pad(ids, [(0, 0), (0, 9)], constant_values=backbone_of(model).config.pad_id)
    if task is None:
        assert_same(result[0].numpy(), model(padded)[0][:, :-9], 1e-4)
    elif task == "classifier":
        assert_same(result[0].log_softmax(-1).numpy(), model(padded)[1], 1e-4)
    elif task == "pretraining":
        places = np.arange(9, dtype="int32")[None]
        ours = task_class(task)({}).serve(model, padded, np.zeros_like(padded), places)["pred_ids"]
        assert result[0].argmax(-1)[:, :9].tolist() == ours.numpy().tolist()
    else:
        logits = result[0] if task == "tagging" else torch.stack(result[:2], -1)
        assert_same(logits.numpy(), model(padded)[:, :-9], 1e-4)


@pytest.mark.parametrize("name", ["bigbird_pegasus", "bart"])
@pytest.mark.interop
def test_exported_encoder_decoders(transformers, torch, tmp_path, assert_same, name):
    model = from_pretrained(MODELS / name, max_decoder_length=30, beam_size=4, alpha=1.5)
    theirs, expected = (
        exported(transformers, model, tmp_path),
        np.load(MODELS / name / "expected.npz"),
    )
    ids, targets = (torch.tensor(expected[key][:1]).long() for key in ("ids", "targets"))
    assert_same(
        theirs(ids, labels=targets).logits.log_softmax(-1).numpy(), expected["log_probs"][:1], 1e-4
    )
    written = theirs.generate(ids)[0, 1:].tolist()
    ours = model.generate(ids.numpy())[0].numpy().tolist()
    assert ours == written + [model.config.pad_id] * (30 - len(written))


@pytest.mark.interop
def test_googles_layout_of_2021(transformers, torch, tmp_path, assert_same):
    """That is `pytorch_model.bin` with tied weights, and `spiece.model`."""
    config = transformers.AutoConfig.from_pretrained(MODELS / "big_bird", vocab_size=600)
    theirs = transformers.BigBirdForPreTraining(config).eval().requires_grad_(False)
    config.save_pretrained(tmp_path)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "spiece.model").write_bytes(Vocabulary.train(TEXTS, 600).serialized)
    source = open_source(tmp_path)
    model = from_pretrained(tmp_path, "pretraining", use_nsp=True)
    assert not load_source(model, source).new
    ids = np.array([load_vocabulary(tmp_path).encode(TEXTS[0])[:61]])
    assert_same(backbone_of(model)(ids)[0], theirs.bert(torch.tensor(ids))[0].numpy(), 1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        f"--init_checkpoint={MINI} --num_frozen_layers=5 --learning_rate=1e-3",
        "--hidden_size=16 --intermediate_size=16 --num_attention_heads=2 --num_hidden_layers=1 "
        "--vocab_size=512 --attention_rules=huggingface --pooler_act=gelu --initializer_range=0.3",
    ],
    ids=["pretrained", "from nothing"],
)
@pytest.mark.interop
def test_a_long_classifier_goes_back_with_its_tokenizer(transformers, tmp_path, assert_same, flags):
    data, run = tmp_path / "train.jsonl", tmp_path / "run"
    examples = zip([TEXTS[0] * 3, "A café owner."], ["long", "short"], strict=True)
    texts = dict(examples)
    data.write_text("\n".join(json.dumps({"text": t, "label": n}) for t, n in texts.items()))
    flags += f" --data_dir={tmp_path} --output_dir={run} --max_encoder_length=1024"
    flags += " --train_batch_size=2 --num_train_steps=2 --num_warmup_steps=0 --cut_documents"
    flags += " --use_gradient_checkpointing --do_export --export_format=huggingface"
    assert cli.main(["classify", *flags.split()]) == 0
    files = [f"--run_dir={run}", f"--input_file={data}", f"--output_file={tmp_path / 'out.jsonl'}"]
    assert cli.main(["predict", *files]) == 0
    ours = [
        json.loads(x)["probabilities"] for x in (tmp_path / "out.jsonl").read_text().splitlines()
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "huggingface")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "huggingface")
    for text, probabilities in zip(texts, ours, strict=True):  # alone, and the long one first
        logits = model(**tokenizer(text, truncation=True, return_tensors="pt")).logits
        assert_same(logits[0].softmax(-1).detach().numpy(), np.array(probabilities), 1e-4)
    assert model.config.id2label == {0: "long", 1: "short"}
    vocabulary = load_vocabulary(run)
    expected = [vocabulary.encode(text) for text in TEXTS]
    assert tokenizer(TEXTS, add_special_tokens=False).input_ids == expected


@pytest.mark.parametrize("name", ["modernbert", "modernbert_tagger"])
@pytest.mark.parametrize("task", [None, "classifier", "pretraining", "tagging", "answering"])
@pytest.mark.interop
def test_exported_modernberts(transformers, torch, tmp_path, assert_same, name, task):
    model = from_pretrained(MODELS / name, task)
    ids = np.random.default_rng(0).integers(4, 40, (1, 55), np.int32)
    result = exported(transformers, model, tmp_path)(torch.tensor(ids))
    padded = np.pad(ids, [(0, 0), (0, 9)], constant_values=3)
    for ours in (model, from_pretrained(tmp_path, task)):
        if task is None:
            assert_same(result[0].numpy(), ours(padded)[0][:, :-9], 1e-4)
        elif task == "classifier":
            assert_same(result[0].log_softmax(-1).numpy(), ours(padded)[1], 1e-4)
        elif task == "pretraining":
            places = np.arange(55, dtype="int32")[None]
            served = task_class(task)({}).serve(ours, padded, np.zeros_like(padded), places)
            assert_same(result[0].log_softmax(-1).numpy(), served["log_probs"], 1e-4)
        else:
            logits = result[0] if task == "tagging" else torch.stack(result[:2], -1)
            assert_same(logits.numpy(), ours(padded)[:, :-9], 1e-4)
