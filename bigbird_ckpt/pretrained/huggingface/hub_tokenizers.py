"""A Hugging Face model's tokenizer files as a vocabulary, and back."""

import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.config.tasks import SummarizationSettings
from bigbird_ckpt.files.hub import ModelFiles, read_optional_json
from bigbird_ckpt.files.writing import write_json
from bigbird_ckpt.models.family import (
    BERT_TEMPLATES,
    NO_HEAD,
    ROBERTA_TEMPLATES,
    Family,
    Json,
)
from bigbird_ckpt.pretrained.huggingface.known_keys import refuse_entry
from bigbird_ckpt.pretrained.huggingface.sentence_modules import MODULES_FILE
from bigbird_ckpt.pretrained.huggingface.special_tokens import framing_tokens, padding_token
from bigbird_ckpt.pretrained.huggingface.tokenizer_options import (
    BERT_CLASSES,
    CLASS_DEFAULTS,
    CLASSES_OF_A_FILE,
    OPTIONS_FILE,
    TOKENIZER_KEYS,
    apply_options,
    check_berts_steps,
    clean_up_spaces,
    cleans_up,
    cuts_start,
    token_spelling,
)
from bigbird_ckpt.text.tokenization import (
    SPACE_BEFORE_MARKUP,
    Frame,
    HubTokenizer,
    SentencePieceModel,
    sentencepiece_model,
    with_note,
)
from bigbird_ckpt.text.vocabulary import TOKENIZER_FILE, Vocabulary

_log = logging.getLogger(__name__)
_THEIR_ROLES = {"start": "bos", "end": "eos"}  # where their word differs
_PLAIN_CLASSES = ("PreTrained", "TokenizersBackend")  # which take a tokenizer.json as it is
_WORDPIECE_TOKENS = {x: f"[{x.upper()}]" for x in ("pad", "unk", "cls", "sep", "mask")}
_BYTE_PAIR_TOKENS = {"cls": "<s>", "pad": "<pad>", "sep": "</s>", "unk": "<unk>", "mask": "<mask>"}


def read_tokenizer(
    files: ModelFiles, family: Family, config: Json, params: Json, head: str
) -> bytes | None:
    """Returns what `Vocabulary` takes, or None if the model has no tokenizer that we can build.

    The result includes what the files beside the vocabulary say of it.
    """
    options = _read_options(files)
    their_class = str(options.get("tokenizer_class") or config.get("tokenizer_class") or "")
    class_name, whole = (
        their_class.removesuffix("Fast").removesuffix("Tokenizer"),
        files.find(TOKENIZER_FILE),
    )
    known = (*CLASSES_OF_A_FILE.split(), *_PLAIN_CLASSES) if whole else family.tokenizer_classes
    if class_name and class_name not in known:
        cause = ", which we do not know" if whole else " without a tokenizer.json"
        _log.warning("%s has a %s%s, so its tokenizer is left out.", files, their_class, cause)
        return None
    place = f"The {OPTIONS_FILE} of {files}"
    TOKENIZER_KEYS.check(options, place)
    for key in () if whole else ("add_bos_token", "add_eos_token"):  # or that file overrules them
        if key in options:
            refuse_entry(f"{key}={options[key]!r}", place)
    has_types = params.get("type_vocab_size", 0) > 1
    drops_types = has_types and not family.sees_token_types(options, head)
    # BigBird's own files exchange the start and the end, which no encoder uses.
    roles = _named_tokens(options, [*_WORDPIECE_TOKENS, *["end"] * family.has_decoder])
    try:
        if whole:
            parts = _Parts(tokenizers.Tokenizer.from_buffer(whole.read_bytes()), {}, None)
        elif family.sentencepiece_file and (path := files.find(family.sentencepiece_file)):
            model = sentencepiece_model(path.read_bytes())
            family.arrange_pieces(model, options)
            named = {**family.special_tokens, **roles}
            is_changed = drops_types or cuts_start(options) or cleans_up(options, family)
            if not is_changed and _has_bigbirds_ids(model, path, named, options):
                return path.read_bytes()
            parts = _Parts(_from_sentencepiece(model), family.special_tokens, family.templates)
        elif (lists := _from_word_lists(files, roles)) is not None:
            parts = lists
        else:
            return None
        tokenizer, roles = parts.tokenizer, {**parts.special_tokens, **roles}
        _add_tokens(tokenizer, options)
        if parts.templates:
            tokenizer.add_special_tokens(list(roles.values()))
            special = [(piece, tokenizer.token_to_id(piece)) for piece in sorted({*roles.values()})]
            single, pair = (template.format(**roles) for template in parts.templates)
            tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
        if class_name in BERT_CLASSES:
            check_berts_steps(tokenizer, their_class)
        if class_name not in _PLAIN_CLASSES:
            apply_options(tokenizer, CLASS_DEFAULTS.get(class_name, {}) | options)
        if cleans_up(options, family):
            clean_up_spaces(tokenizer, options)
        if not family.has_decoder:
            is_plain = class_name in _PLAIN_CLASSES  # or else the options overrule the file
            is_trained = head != NO_HEAD or bool(files.find(MODULES_FILE))
            framing = framing_tokens(tokenizer, is_trained and is_plain)
            roles = roles | framing if is_plain else framing | roles
        keeps_end = cuts_start(
            {"truncation_side": (tokenizer.truncation or {}).get("direction"), **options}
        )
        return _serialized(tokenizer, roles, params["vocab_size"], drops_types, keeps_end)
    except Exception as error:  # which is what the library raises
        raise ValueError(f"Cannot read the tokenizer of {files} ({error}).") from error


class _Parts(NamedTuple):
    """A tokenizer, with the special tokens and the templates that its files do not hold."""

    tokenizer: tokenizers.Tokenizer
    special_tokens: Mapping[str, str]
    templates: tuple[str, str] | None


def _read_options(files: ModelFiles) -> dict[str, Any]:
    """Returns `tokenizer_config.json`, with what older folders keep in two further files."""
    read = functools.partial(read_optional_json, files)
    options = read(OPTIONS_FILE)
    if "added_tokens_decoder" in options:
        return options
    added = {str(index): {"content": x} for x, index in read("added_tokens.json").items()}
    return options | read("special_tokens_map.json") | {"added_tokens_decoder": added}


def _named_tokens(options: Json, roles: list[str]) -> dict[str, str]:
    by_role = {
        role: token_spelling(options.get(f"{_THEIR_ROLES.get(role, role)}_token")) for role in roles
    }
    return {role: piece for role, piece in by_role.items() if isinstance(piece, str)}


def _has_bigbirds_ids(
    model: SentencePieceModel, path: Path, roles: Mapping[str, str], options: Json
) -> bool:
    """Tells whether SentencePiece itself can serve, as for a vocabulary of our own."""
    if model != sentencepiece_model(path.read_bytes()) or not options.get("add_prefix_space", True):
        return False
    if any(int(index) >= len(model.pieces) for index in options["added_tokens_decoder"]):
        return False
    try:
        return roles.items() <= Vocabulary(path.read_bytes()).special_pieces().items()
    except ValueError:  # it is too small to have those ids
        return False


def _from_word_lists(files: ModelFiles, roles: Mapping[str, str]) -> _Parts | None:
    """Builds BERT's tokenizer from `vocab.txt`, or RoBERTa's from `vocab.json` and `merges.txt`."""
    if words := files.find("vocab.txt"):
        model = models.WordPiece.from_file(str(words), unk_token=roles.get("unk", "[UNK]"))
        tokenizer = tokenizers.Tokenizer(model)
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
        return _Parts(tokenizer, _WORDPIECE_TOKENS, BERT_TEMPLATES)
    pairs, merges = map(files.find, ("vocab.json", "merges.txt"))
    if not (pairs and merges):
        return None
    tokenizer = tokenizers.Tokenizer(models.BPE.from_file(str(pairs), str(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _Parts(tokenizer, _BYTE_PAIR_TOKENS, ROBERTA_TEMPLATES)


def _add_tokens(tokenizer: tokenizers.Tokenizer, options: Json) -> None:
    """Adds the tokens that the options list and the vocabulary's own file lacks."""
    further = options.get("additional_special_tokens") or options.get("extra_special_tokens") or ()
    special = [
        *map(token_spelling, further),
        *_named_tokens(options, [*_WORDPIECE_TOKENS]).values(),
    ]
    present = tokenizer.get_added_tokens_decoder()
    for index, entry in sorted((int(i), x) for i, x in options["added_tokens_decoder"].items()):
        is_special = entry.get("special", entry["content"] in special)
        fields = {name: entry.get(name, False) for name in ("single_word", "lstrip", "rstrip")}
        fields |= {"special": is_special, "normalized": entry.get("normalized", not is_special)}
        if index not in present:
            tokenizer.add_tokens([tokenizers.AddedToken(entry["content"], **fields)])
        if (actual := tokenizer.token_to_id(entry["content"])) != index:
            raise ValueError(f"its files give {entry['content']!r} the ids {actual} and {index}")


def _serialized(
    tokenizer: tokenizers.Tokenizer,
    roles: Mapping[str, str],
    rows: int,
    drops_types: bool,
    keeps_end: bool,
) -> bytes:
    """`rows` is the size of the word table. Special tokens beyond it are left out."""
    vocabulary = Vocabulary(tokenizer.to_str().encode())
    if drops_types and tokenizer.post_processor is not None:
        pair = vocabulary.pair_frame
        untyped = Frame(pair.ids, tuple((0,) * len(ids) for ids in pair.ids), (0, 0))
        tokenizer.post_processor = _processor(tokenizer, vocabulary.summary_frame, untyped)
    content, usual = json.loads(tokenizer.to_str()), vocabulary.special_pieces()
    for token in [x for x in content["added_tokens"] if x["special"] and x["id"] >= rows]:
        content["added_tokens"].remove(token)
        pieces = content["model"]["vocab"]
        if isinstance(pieces, dict):
            pieces.pop(token["content"], None)
    known = {role: x for role, x in roles.items() if tokenizer.token_to_id(x) is not None}
    if "pad" in usual | known:
        known["pad"] = padding_token(content, usual | known, rows)
    unusual = {role: x for role, x in known.items() if usual.get(role) != x}
    return with_note(content, unusual, keeps_end)


def _processor(
    tokenizer: tokenizers.Tokenizer, single: Frame, pair: Frame | None = None
) -> processors.TemplateProcessing:
    """Returns the post-processor that adds these frames."""

    def template(frame: Frame) -> list[str]:
        texts = [[-1 - index] for index in range(len(frame.text_types))]
        words = {-1: "$A", -2: "$B"}
        pairs = zip(*frame.around(*texts), strict=True)
        return [f"{words.get(i) or tokenizer.id_to_token(i)}:{type_id}" for i, type_id in pairs]

    ids = {i for frame in (single, pair or single) for part in frame.ids for i in part}
    special = [(tokenizer.id_to_token(i), i) for i in sorted(ids)]
    return processors.TemplateProcessing(template(single), pair and template(pair), special)


def write_tokenizer(
    vocabulary: Vocabulary,
    folder: Path,
    params: Json,
    has_decoder: bool,
    has_types: bool,
    fills_masks: bool = False,
) -> None:
    """Writes the files from which `transformers.AutoTokenizer` gives the ids that our tasks do.

    Args:
        vocabulary: The model's.
        folder: Where to write.
        params: The model's. They say how long a text may be, and how it is prepared.
        has_decoder: Whether the model is a summarizer.
        has_types: Whether the model's class in `transformers` takes token types.
        fills_masks: Whether it is a masked language model, whose users spell `[MASK]` in a text.
    """
    serialized = vocabulary.serialized
    if vocabulary.file_name != TOKENIZER_FILE:
        serialized = (
            _from_sentencepiece(sentencepiece_model(vocabulary.for_export())).to_str().encode()
        )
    tokenizer = HubTokenizer(serialized, "The vocabulary").for_transformers()
    is_plain = has_decoder and SummarizationSettings.from_params(params).text_rules == "upstream"
    reading, steps = DataSettings.from_params(params), []
    if newline := reading.substitute_newline:
        steps.append(normalizers.Replace("\n", newline))
    if is_plain:
        steps.append(normalizers.Replace(tokenizers.Regex(SPACE_BEFORE_MARKUP), ""))
    if steps:
        existing = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([*steps, *existing])
    if has_decoder:
        frame = Frame.of_text() if is_plain else vocabulary.summary_frame
        tokenizer.post_processor = _processor(tokenizer, frame)
    else:
        tokenizer.post_processor = _processor(
            tokenizer, vocabulary.text_frame, vocabulary.pair_frame
        )
    (folder / TOKENIZER_FILE).write_bytes(tokenizer.to_str().encode())
    pieces = vocabulary.special_pieces()
    options = {
        **{f"{_THEIR_ROLES.get(role, role)}_token": piece for role, piece in pieces.items()},
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": reading.max_encoder_length,
        "model_input_names": ["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        "split_special_tokens": not fills_masks,
        "truncation_side": "left" if vocabulary.keeps_end else "right",
    }
    write_json(folder / OPTIONS_FILE, options)


def _from_sentencepiece(proto: SentencePieceModel) -> tokenizers.Tokenizer:
    """`transformers` would take any SentencePiece model of a BigBird for a unigram model."""
    trained, cleaning = proto.trainer_spec, proto.normalizer_spec
    model: models.Model
    if trained.model_type == trained.BPE:
        scores = {p.piece: p.score for p in proto.pieces if p.type == p.NORMAL}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(scores, key=lambda piece: -scores[piece])
            for cut in range(1, len(piece))
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        model = models.BPE(
            {p.piece: index for index, p in enumerate(proto.pieces)},
            merges,
            unk_token=proto.pieces[trained.unk_id].piece,
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
        )
    else:
        table = [(p.piece, p.score) for p in proto.pieces]
        model = models.Unigram(table, trained.unk_id, trained.byte_fallback)
    tokenizer = tokenizers.Tokenizer(model)
    steps: list[normalizers.Normalizer] = []
    if cleaning.precompiled_charsmap:
        steps += [normalizers.Precompiled(cleaning.precompiled_charsmap)]
    if cleaning.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z| (?= )"), "")]
    steps += [normalizers.Prepend(" ")] * cleaning.add_dummy_prefix
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.add_special_tokens(
        [p.piece for p in proto.pieces if p.type in (p.CONTROL, p.UNKNOWN)]
    )
    if trained.model_type == trained.BPE:  # a unigram model finds these by their scores
        tokenizer.add_tokens([p.piece for p in proto.pieces if p.type == p.USER_DEFINED])
    return tokenizer
