"""A Hugging Face model's tokenizer files as a vocabulary, and back."""

from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2

from bigbird_ckpt.files.hub import ModelFiles, read_json
from bigbird_ckpt.files.writing import write_json
from bigbird_ckpt.text.vocabulary import TOKENIZER_FILE, Vocabulary

_SENTENCEPIECE = "spiece.model"
_ROLES = {"start": "bos", "end": "eos"}  # where their word differs


def read_tokenizer(files: ModelFiles) -> bytes | None:
    """Returns what `Vocabulary` takes, or None if the model comes without a tokenizer."""
    if whole := files.find(TOKENIZER_FILE):
        return whole.read_bytes()
    path = files.find("tokenizer_config.json")
    options = read_json(path) if path else {}
    if pieces := files.find(_SENTENCEPIECE):
        if options.get("offset"):
            raise ValueError(
                f"The tokenizer of {files} shifts the ids of its {_SENTENCEPIECE}; save it as a "
                f"{TOKENIZER_FILE} with transformers."
            )
        return pieces.read_bytes()
    words, pairs, merges = map(files.find, ("vocab.txt", "vocab.json", "merges.txt"))
    try:
        if words:
            tokenizer = tokenizers.BertWordPieceTokenizer(
                str(words),
                lowercase=options.get("do_lower_case", True),
                strip_accents=options.get("strip_accents"),
                handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            )
        elif pairs and merges:
            prefix = options.get("add_prefix_space", False)
            tokenizer = tokenizers.ByteLevelBPETokenizer(str(pairs), str(merges), prefix)
            tokenizer.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
            ends = [(token, tokenizer.token_to_id(token)) for token in ("</s>", "<s>")]
            tokenizer.post_processor = tokenizers.processors.RobertaProcessing(
                ends[0], ends[1], True, prefix
            )
        else:
            return None
    except Exception as error:  # which is what the library raises
        raise ValueError(f"Cannot read the tokenizer of {files} ({error}).") from error
    return tokenizer.to_str().encode()


def write_tokenizer(
    vocabulary: Vocabulary, folder: Path, length: int, framed: bool, newline: str | None = None
) -> None:
    """Writes the files from which `transformers.AutoTokenizer` gives the ids that our tasks do.

    An encoder's input is `framed` by [CLS] and [SEP]. A summarizer's has no special id.
    `newline` is the run's `substitute_newline`.
    """
    pieces = vocabulary.special_pieces()
    if vocabulary.file_name == TOKENIZER_FILE:
        tokenizer = tokenizers.Tokenizer.from_buffer(vocabulary.serialized)
    else:
        tokenizer = _from_sentencepiece(vocabulary.serialized)
        tokenizer.add_special_tokens(list(pieces.values()))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if newline:
        steps = [tokenizers.normalizers.Replace("\n", newline), tokenizer.normalizer]
        tokenizer.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
    if not framed:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A")
    elif tokenizer.post_processor is None:
        ends = [(pieces[role], vocabulary.special(role)) for role in ("sep", "cls")]
        tokenizer.post_processor = tokenizers.processors.BertProcessing(ends[0], ends[1])
    (folder / TOKENIZER_FILE).write_bytes(tokenizer.to_str().encode())
    options = {f"{_ROLES.get(role, role)}_token": piece for role, piece in pieces.items()}
    options |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    more = {"model_max_length": length, "split_special_tokens": True}
    write_json(folder / "tokenizer_config.json", {**options, **more})


def _from_sentencepiece(serialized: bytes) -> tokenizers.Tokenizer:
    """`transformers` would take any SentencePiece model of a BigBird for a unigram model."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
    trained, cleaning = proto.trainer_spec, proto.normalizer_spec
    model: Any
    if trained.model_type == trained.BPE:
        scores = {p.piece: p.score for p in proto.pieces if p.type == p.NORMAL}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(scores, key=lambda piece: -scores[piece])
            for cut in range(1, len(piece))
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        model = tokenizers.models.BPE(
            {p.piece: index for index, p in enumerate(proto.pieces)},
            merges,
            unk_token=proto.pieces[trained.unk_id].piece,
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
        )
    else:
        table = [(p.piece, p.score) for p in proto.pieces]
        model = tokenizers.models.Unigram(table, trained.unk_id, trained.byte_fallback)
    tokenizer, normalizers = tokenizers.Tokenizer(model), tokenizers.normalizers
    steps: list[Any] = []
    if cleaning.precompiled_charsmap:
        steps += [normalizers.Precompiled(cleaning.precompiled_charsmap)]
    if cleaning.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z| (?= )"), "")]
    steps += [normalizers.Prepend(" ")] * cleaning.add_dummy_prefix
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    tokenizer.add_tokens([p.piece for p in proto.pieces if p.type == p.USER_DEFINED])
    return tokenizer
