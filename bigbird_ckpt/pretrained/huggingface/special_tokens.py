"""Chooses the tokens that frame a text and pad it, from a Hugging Face tokenizer's own."""

import re
from collections.abc import Mapping

import tokenizers

from bigbird_ckpt.models.family import Json
from bigbird_ckpt.text.vocabulary import Vocabulary


def framing_tokens(tokenizer: tokenizers.Tokenizer, needs_own: bool) -> dict[str, str]:
    """Returns the two tokens that the file puts around a text, which our encoders then get too.

    A file that adds none gets the usual ones, unless the model was trained with the file's own.
    """
    before, after = Vocabulary(tokenizer.to_str().encode()).summary_frame.ids
    if len(before) == len(after) == 1:
        return {
            "cls": str(tokenizer.id_to_token(*before)),
            "sep": str(tokenizer.id_to_token(*after)),
        }
    if before or after or needs_own:
        raise ValueError(
            f"its post_processor puts {len(before)} token(s) before a text and {len(after)} after "
            "it, and only one on each side is followed; use another model"
        )
    return {}


def padding_token(content: Json, roles: Mapping[str, str], rows: int) -> str:
    """Returns a token that no text or frame has, so that the ids tell each text's length.

    That is the tokenizer's own unless it has another role too, as `[SEP]` may. The model never
    reads a padded position, so any other such token serves as well.
    """
    pieces = content["model"]["vocab"]
    pieces = pieces if isinstance(pieces, dict) else {x: i for i, (x, _) in enumerate(pieces)}
    special = {x["content"]: x["id"] for x in content["added_tokens"] if x["special"]}
    ids, taken = pieces | special, {x for role, x in roles.items() if role not in ("pad", "mask")}
    taken.add(content["model"].get("unk_token"))
    taken |= {x for x in ids if len(x) == 1}  # text that spells a longer one is cut in two
    if (own := roles["pad"]) not in taken | {roles.get("mask")}:
        return own
    spare = [x for x in pieces if re.fullmatch(r"\[(PAD|unused\d+)]|<pad>", x)]
    candidates = [x for x in (*spare, *special) if x not in taken and ids[x] < rows]
    # Only pre-training uses the mask.
    if chosen := min(candidates, key=lambda x: x == roles.get("mask"), default=None):
        return chosen
    raise ValueError(
        f"its pad_token is {own!r}, which texts have too, and no other special token is free to "
        "stand for padding; add one to the tokenizer and the model"
    )
