"""CoNLL's columns: a token and its tag on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.records import Reading, Record

_DOCUMENT_MARK = "-DOCSTART-"
_COMMENT = re.compile(r"# ?[\w.-]+ = |# newdoc|# newpar")


def read_conll(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields `tokens` and `tags`, the first and the last column.

    A record is a document if `-DOCSTART-` lines mark any, and otherwise a sentence.
    """
    has_documents = any(
        x.startswith(_DOCUMENT_MARK) for _, x in text_files.read_lines(path, reading)
    )
    wants_tags = "tags" in reading.columns
    tokens: list[str] = []
    tags: list[str] = []
    first = size = width = 0
    opens_sentence = True

    def record() -> Record:
        return reading.record([("tokens", tokens), ("tags", tags)], f"{path}, line {first}")

    for number, line in text_files.read_lines(path, reading):
        cells = re.split(r" *\t[\t ]*" if "\t" in line.strip() else " +", line.strip(" \t\n"))
        if _COMMENT.match(line):
            continue
        if cells == [""] or cells[0].startswith(_DOCUMENT_MARK):
            if tokens and (cells[0] or not has_documents):
                yield record()
                tokens, tags, size = [], [], 0
            opens_sentence = True
            continue
        width = width or len(cells)
        if wants_tags and (len(cells) != width or width < 2):
            raise ValueError(
                f"{path}, line {number}: it has {len(cells)} column(s), not {max(width, 2)}; give "
                "each line a token first and its tag last."
            )
        first, size = first if tokens else number, size + len(line)
        if size > text_files.MAX_RECORD_LENGTH:
            raise text_files.too_long(f"{path}, line {first}")
        tokens.append(cells[0])
        # No entity goes on from the sentence before.
        tags.append(re.sub("^I-", "B-", cells[-1]) if opens_sentence else cells[-1])
        opens_sentence = False
    if tokens:
        yield record()
