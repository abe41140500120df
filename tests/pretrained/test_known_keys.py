"""Whatever a model's files say is followed, known to be harmless, or refused by name."""

import dataclasses
import inspect
import json

import huggingface_hub
import numpy as np
import pytest

from bigbird_ckpt import TextClassifier, TextEmbedder, from_pretrained, load_vocabulary
from bigbird_ckpt.pretrained.sources import open_source

OPTIONS, ENCODER = "tokenizer_config.json", "sentence_bert_config.json"


def listed(*names):
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(names, 1))]
    classes = [f"sentence_transformers.models.{x}" for x in ("Transformer", *names)]
    return [{"type": x, "path": path} for x, path in zip(classes, paths, strict=True)]


EMBEDDER = {"modules.json": listed("Pooling", "Normalize"), "1_Pooling/config.json": {}}
ROPE = {"full_attention": {"rope_theta": 9.0, "partial_rotary_factor": 0.5}}
FOREIGN = [*listed("Pooling"), {"type": "my_code.Normalize", "path": "2_Normalize"}]
ON_TOKENS = {"module_input_name": "token_embeddings"}


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("bert", "config.json", {"novelty": 3}, "novelty=3"),
        ("bert", "config.json", {"pruned_heads": {"0": [1]}}, "pruned_heads="),
        ("bert", "config.json", {"is_causal": True}, "is_causal=True"),
        ("bert", "config.json", {"auto_map": {"AutoModel": "a.B"}}, "auto_map="),
        ("bert", "config.json", {"sentence_transformers": {"activation_fn": "a.B"}}, "a.B"),
        ("bert", "config.json", {"sliding_window": 4}, "sliding_window=4"),
        ("modernbert", "config.json", {"rope_parameters": ROPE}, "partial_rotary_factor=0.5"),
        ("modernbert", "config.json", {"rope_parameters": {"rope_theta": 5}}, "rope_theta=5"),
        ("roberta", "config.json", {"pad_token_id": 1, "eos_token_id": 1}, "pad_token_id=1"),
        (
            "roberta",
            "config.json",
            {"pad_token_id": 3, "max_position_embeddings": 66},
            "pad_token_id=3, which texts have too",
        ),
        ("bert", OPTIONS, {"tokenizer_class": "BertTokenizer"}, "prepares text otherwise"),
        ("bert", "config.json", {"sentence_transformers": "x"}, "sentence_transformers='x'"),
        (
            "bert",
            OPTIONS,
            {"unk_token": "[MASK]", "tokenizer_class": "MPNetTokenizer"},
            "unk_token is '.MASK.'",
        ),
        ("bert", OPTIONS, {"never_split": ["w1 w2"]}, "never_split="),
        ("bert", OPTIONS, {"word_tokenizer_type": "mecab"}, "word_tokenizer_type="),
        ("bert", "tokenizer.json", {"post_processor": None}, "0 token.s. before a text"),
        ("bert", "2_Normalize/config.json", ON_TOKENS, "module_input_name='token_embeddings'"),
        ("bert", "1_Pooling/config.json", {"pooling_mode_lasttoken": True}, "lasttoken=True"),
        ("bert", "1_Pooling/config.json", {"temperature": 2}, "temperature=2"),
        ("bert", ENCODER, {"query_length": 4}, "query_length=4"),
        ("bert", ENCODER, {"module_output_name": "sentence_embedding"}, "module_output_name="),
        ("bert", "config_sentence_transformers.json", {"model_type": "Sparse"}, "'Sparse'"),
        ("bert", "modules.json", FOREIGN, "my_code.Normalize"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(hub_model, name, file, content, message):
    with pytest.raises(ValueError, match=message):
        TextEmbedder.from_pretrained(hub_model(name, EMBEDDER | {file: content}))


@pytest.mark.parametrize(
    "entry", [{"init_lora_weights": "astra"}, {"kasa_config": {"beta": 1}}, {"novelty": False}]
)
def test_an_adapter_that_may_change_its_base_is_refused(hub_model, entry):
    folder = hub_model("bert", {"adapter_config.json": {"peft_type": "LORA", **entry}})
    with pytest.raises(ValueError, match=f"has {next(iter(entry))}=.*merge_and_unload"):
        open_source(folder)


@pytest.mark.parametrize("entry", [{"novelty": 1}, {"eos_token_id": [2, 5]}, {"max_time": 3}])
def test_a_search_that_we_lack_is_refused(hub_model, entry):
    with pytest.raises(ValueError, match=f"{next(iter(entry))}=.*--search_rules=huggingface"):
        from_pretrained(hub_model("bart", {"generation_config.json": entry}))


def test_other_names_for_a_setting_are_followed(hub_model):
    assert open_source(hub_model("modernbert", sliding_window=3)).params["local_attention"] == 6
    heads = open_source(hub_model("distilbert", num_attention_heads=4, novelty=None)).params
    assert heads["num_attention_heads"] == 4


@pytest.mark.parametrize(
    ("pad", "special"),
    [
        ("[SEP]", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]),
        ("[UNK]", ["[spare]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]),
        ("[CLS]", ["[MASK]", "[UNK]", "[CLS]", "[SEP]"]),
    ],
)
def test_a_padding_token_that_texts_have_too_is_never_masked(hub_model, pad, special):
    folder = hub_model("modernbert", {OPTIONS: {"pad_token": pad}}, special, num_hidden_layers=4)
    assert open_source(folder).params["pad_id"] == 0
    if pad == "[SEP]":  # the same model with a padding token of its own gives the truth
        texts = ["w1 ? w2", "w3 " * 20]
        models = (TextClassifier.from_pretrained(x) for x in (folder, hub_model("modernbert")))
        np.testing.assert_array_equal(*(model(texts) for model in models))


def test_padding_needs_a_free_token(hub_model):
    with pytest.raises(ValueError, match="pad_token is '.SEP.', which texts have too"):
        open_source(hub_model("bert", special=["[SEP]", "[UNK]", "[CLS]"]))
    (folder := hub_model("modernbert", sep_token_id=3)).joinpath("tokenizer.json").unlink()
    (folder / OPTIONS).unlink()
    with pytest.raises(ValueError, match="pad_token_id=3, which is also a token of every text"):
        from_pretrained(folder)


def test_a_tokenizers_side_of_cutting_and_its_cleaning_are_followed(hub_model):
    options = {"truncation_side": "left", "clean_up_tokenization_spaces": True}
    folder = hub_model("bart", {OPTIONS: options})
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["vocab"]["."] = 35
    (folder / "tokenizer.json").write_text(json.dumps(content))
    vocabulary = load_vocabulary(folder)
    assert vocabulary.encode_start("w0 w1 w2", 2) == ([6, 7], True)
    assert vocabulary.encode_pair("w0 w1 w2", "w3", 6)[0] == [2, 6, 7, 3, 8, 3]
    assert vocabulary.decode([5, 6, 35]) == "w0 w1."


def test_a_download_that_breaks_off_is_named(monkeypatch):
    def download(*_, **__):
        raise type("RemoteProtocolError", (Exception,), {})("peer closed connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match="from owner/model broke off .*peer closed.*try again"):
        from_pretrained("owner/model")


@pytest.mark.slow
@pytest.mark.interop
class TestAgainstTheLibraries:
    """A key that a library adds fails here, until it is followed, harmless or limited."""

    def test_configs(self):
        from bigbird_ckpt.models.architecture import all_architectures
        from bigbird_ckpt.pretrained.huggingface import hub_config, hub_generation, hub_tokenizers

        transformers = pytest.importorskip("transformers")
        for family in (x for each in all_architectures() for x in each.families):
            theirs = transformers.AutoConfig.for_model(family.model_type)
            content = json.loads(theirs.to_json_string(use_diff=False))
            known = hub_config.config_keys(family, hub_config.read_config(family, content, "it"))
            settable = [name for name, x in vars(type(theirs)).items() if isinstance(x, property)]
            assert [key for key in (*content, *settable) if key not in known] == []
            assert theirs.attribute_map == family.aliases
        search = transformers.GenerationConfig().to_dict()
        assert [key for key in search if key not in hub_generation.GENERATION_KEYS] == []
        for name in ("Bert", "DistilBert", "Roberta", "XLMRoberta", "BigBird", "Pegasus"):
            arguments = inspect.signature(getattr(transformers, f"{name}Tokenizer")).parameters
            options = arguments.keys() - {"vocab", "merges", "args", "kwargs"}
            unknown = [key for key in options if key not in hub_tokenizers.TOKENIZER_KEYS]
            assert set(unknown) <= {"_spm_precompiled_charsmap"}  # which no file holds

    def test_adapters(self):
        from bigbird_ckpt.pretrained.huggingface.peft_adapters import ADAPTER_KEYS

        peft = pytest.importorskip("peft")
        assert [
            x.name for x in dataclasses.fields(peft.LoraConfig) if x.name not in ADAPTER_KEYS
        ] == []
        assert ADAPTER_KEYS.unfollowed(peft.LoraConfig().to_dict()) is None

    def test_sentence_modules(self, hub_model):
        from bigbird_ckpt.pretrained.huggingface import sentence_modules

        library = pytest.importorskip("sentence_transformers")
        modules = library.sentence_transformer.modules
        known = sentence_modules.MODULE_KEYS
        known = known | {"Transformer": sentence_modules.encoder_keys("feature-extraction")}
        for name, keys in known.items():
            assert [key for key in getattr(modules, name).config_keys if key not in keys] == []
        for kind in (library.SentenceTransformer, library.CrossEncoder):
            kind(str(folder := hub_model("bert"))).save(str(folder / "saved"))
            assert open_source(folder / "saved").vocabulary
