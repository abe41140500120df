"""A Hugging Face model's tokenizer files as a vocabulary, and back."""

from pathlib import Path

from bigbird_ckpt.core.files import write_json
from bigbird_ckpt.core.hub_files import ModelFiles, read_json
from bigbird_ckpt.core.vocabulary import TOKENIZER_FILE, Vocabulary

_SENTENCEPIECE = "spiece.model"
_ROLES = {"start": "bos", "end": "eos"}  # where their word differs


def read_tokenizer(files: ModelFiles) -> bytes | None:
    """Returns what `Vocabulary` takes, or None if the model comes without a tokenizer."""
    import tokenizers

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
            tokenizer.post_processor = tokenizers.processors.RobertaProcessing(*ends, True, prefix)
        else:
            return None
    except Exception as error:  # which is what the library raises
        raise ValueError(f"Cannot read the tokenizer of {files} ({error}).") from error
    return tokenizer.to_str().encode()


def write_tokenizer(vocabulary: Vocabulary, folder: Path, length: int) -> None:
    """Writes the files from which `transformers.AutoTokenizer` gives the same ids."""
    is_json = vocabulary.file_name == TOKENIZER_FILE
    (folder / (TOKENIZER_FILE if is_json else _SENTENCEPIECE)).write_bytes(vocabulary.serialized)
    pieces = vocabulary.special_pieces()
    options = {f"{_ROLES.get(role, role)}_token": piece for role, piece in pieces.items()}
    kind = "PreTrainedTokenizerFast" if is_json else "BigBirdTokenizer"
    write_json(
        folder / "tokenizer_config.json",
        options | {"tokenizer_class": kind, "model_max_length": length},
    )
