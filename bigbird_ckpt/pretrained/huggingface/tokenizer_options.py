"""The options in `tokenizer_config.json`: which we know, and what they do to a tokenizer."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bigbird_ckpt.models.family import Family, Json
from bigbird_ckpt.pretrained.huggingface.known_keys import OFF, KnownKeys

OPTIONS_FILE = "tokenizer_config.json"
# Their options, and the fields of a BertNormalizer that they overrule.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# The classes that do nothing but what their tokenizer.json and the options below say.
CLASSES_OF_A_FILE = """
    Albert Bart Barthez Bert BigBird Camembert ConvBert Deberta DebertaV2 DistilBert Electra GPT2
    GPTNeoX Gemma Herbert LED Llama Longformer MPNet MobileBert Pegasus Roberta T5 XLMRoberta
"""
BERT_CLASSES = ("Bert", "DistilBert", "Electra")
# What these classes take an option to be that is left out, whatever their tokenizer.json says.
CLASS_DEFAULTS = {
    **dict.fromkeys(BERT_CLASSES, {"do_lower_case": True}),
    **dict.fromkeys(("Roberta", "Bart"), {"add_prefix_space": False}),
}
_CLEANS_BYTE_PAIRS = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_AFTER_NO_SPACE = r"[.?!,]|n't|'m|'s|'ve|'re"  # in a summary whose spaces are cleaned up
TOKENIZER_KEYS = KnownKeys(
    followed=f"""
        {" ".join(_BERT_OPTIONS)} tokenizer_class added_tokens_decoder add_prefix_space offset
        additional_special_tokens extra_special_tokens model_input_names truncation_side
        clean_up_tokenization_spaces {_CLEANS_BYTE_PAIRS} add_bos_token add_eos_token
    """,
    # Other special tokens are text to us, and we do our own padding and cutting.
    harmless="""
        *_token mask_token_sent model_specific_special_tokens split_special_tokens
        model_max_length max_len max_length stride truncation truncation_strategy padding
        padding_side pad_to_multiple_of pad_token_type_id return_tensors errors trim_offsets
        name_or_path *_file backend is_local local_files_only use_fast from_slow cache_dir legacy
        revision trust_remote_code processor_class chat_template unk_id
        spaces_between_special_tokens return_token_type_ids return_special_tokens_mask
        return_offsets_mapping model_type vocab_size device do_lowercase do_lower lowercase
        keep_accents
    """,
    limited={
        **dict.fromkeys(("never_split", "sp_model_kwargs", "init_inputs", "auto_map"), OFF),
        **dict.fromkeys(("fix_mistral_regex", "src_lang", "tgt_lang"), OFF),
        **dict.fromkeys(("do_basic_tokenize", "add_special_tokens", "clean_text"), (True,)),
    },
)


def token_spelling(token: object) -> object:
    """Returns the text of a token, which the options give alone or in a dictionary."""
    return token.get("content") if isinstance(token, dict) else token


def apply_options(tokenizer: tokenizers.Tokenizer, options: Json) -> None:
    """In `transformers`, these options come before what a `tokenizer.json` says."""
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        for option in _BERT_OPTIONS.keys() & options.keys():
            setattr(tokenizer.normalizer, _BERT_OPTIONS[option], options[option])
    unknown, model = token_spelling(options.get("unk_token")), tokenizer.model
    if unknown and isinstance(model, models.WordPiece) and unknown != model.unk_token:
        raise ValueError(
            f"its unk_token is {unknown!r} in {OPTIONS_FILE}, but {model.unk_token!r} in "
            "tokenizer.json; make them agree"
        )
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        adds_space = tokenizer.pre_tokenizer.add_prefix_space
        tokenizer.pre_tokenizer.add_prefix_space = bool(options.get("add_prefix_space", adds_space))
    elif options.get("add_prefix_space") is False and "\u2581" in "".join(
        tokenizer.encode("a").tokens
    ):
        raise ValueError("its add_prefix_space=False is not followed; use another model")


def check_berts_steps(tokenizer: tokenizers.Tokenizer, their_class: str) -> None:
    """Only some releases of `transformers` take such a class's steps from the file."""
    steps = str(tokenizer.normalizer), str(tokenizer.pre_tokenizer)
    if "BertNormalizer" not in steps[0] or not steps[1].startswith("BertPreTokenizer"):
        raise ValueError(
            f"its tokenizer.json prepares text otherwise than its {their_class} does; to follow "
            f"the file, set tokenizer_class to PreTrainedTokenizerFast in {OPTIONS_FILE}"
        )


def cuts_start(options: Json) -> bool:
    """Tells whether a text that is too long loses its start."""
    return options.get("truncation_side") == "left"


def cleans_up(options: Json, family: Family) -> bool:
    """Tells whether the spaces in a model's summaries are to be cleaned up."""
    return family.has_decoder and bool(options.get("clean_up_tokenization_spaces"))


def clean_up_spaces(tokenizer: tokenizers.Tokenizer, options: Json) -> None:
    """Has decoding drop the spaces that `transformers` does. It spares byte-pair tokenizers."""
    if isinstance(tokenizer.model, models.BPE) and not options.get(_CLEANS_BYTE_PAIRS):
        return
    steps = [tokenizer.decoder or decoders.WordPiece(prefix="\0", cleanup=False), decoders.Fuse()]
    steps += [decoders.Replace(" ' ", "'")]
    steps += [decoders.Replace(tokenizers.Regex(f" (?={_AFTER_NO_SPACE})"), "")]
    tokenizer.decoder = decoders.Sequence(steps)
