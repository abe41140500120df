"""CoNLL's columns: a word and its tag on each line, and an empty line after each sentence."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from bigbird_ckpt.data.formats import text_files
from bigbird_ckpt.data.records import Reading, Record, folded

_DOCUMENT_MARK = "-DOCSTART-"
_COMMENT = re.compile(r"# ?[\w.-]+ = |# newdoc|# newpar|# id \S{8}|#\thttp")
_TITLES = {"token", "tokens", "word", "words", "form", "tag", "tags", "label", "ner", "nertags"}
_INDEX = re.compile(r"\d+([-.]\d+)?")
_ENTITY_TAG = re.compile(r"[OBIESLUMW]|[BIESLUMW][-_](.+)")
_BRACKETED = re.compile(r"\([A-Z_]+\*")
_BLANKS = {"_", "-", "-X-"}
# The types of phrase in CoNLL-2003's column of chunks, for English and for German.
_CHUNKS = {"NP", "VP", "PP", "ADVP", "ADJP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_CHUNKS |= {"NC", "VC", "PC"}
_CONLL_U_WIDTH, _PART_OF_SPEECH = 10, 3
_ENTITY_IN_MISC = re.compile(r"(?:^|\|)(?:NER?|name)=([^|]+)")  # CoNLL-U's last column


@dataclasses.dataclass
class _Column:
    """What holds for all the values of a column so far."""

    is_index: bool = True
    is_blank: bool = True
    is_entity_tag: bool = True
    types: set[str] = dataclasses.field(default_factory=set)

    def add(self, cell: str) -> None:
        self.is_index = self.is_index and bool(_INDEX.fullmatch(cell))
        self.is_blank = self.is_blank and cell in _BLANKS
        match = self.is_entity_tag and _ENTITY_TAG.fullmatch(cell)
        self.is_entity_tag = bool(match)
        if match and cell != "O":
            self.types.add(match[1] or "")


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Which columns hold the word and its tag."""

    word: int
    tag: int
    has_documents: bool
    has_entity_tags: bool = False
    is_conll_u: bool = False

    def tag_of(self, cells: list[str], opens_sentence: bool) -> str:
        tag = cells[self.tag]
        if self.is_conll_u and self.has_entity_tags:
            tag = match[1] if (match := _ENTITY_IN_MISC.search(tag)) else "O"
        # No entity goes on from the sentence before.
        inside = "^I(?=[-_]|$)" if self.has_entity_tags else "^I(?=-)"
        return re.sub(inside, "B", tag) if opens_sentence else tag


def _lines(path: Path, reading: Reading) -> Iterator[tuple[int, list[str]]]:
    """Yields each line's number and cells, but for comments and a first line of titles."""
    for number, line in text_files.read_lines(path, reading):
        cells = re.split(r" *\t[\t ]*" if "\t" in line.strip() else " +", line.strip(" \t\n"))
        is_titles = number == 1 and len(_TITLES & set(map(folded, cells))) > 1
        if not (is_titles or _COMMENT.match(line)):
            yield number, cells


def _layout_of(path: Path, reading: Reading) -> _Layout:
    columns: list[_Column] = []
    has_documents = has_entities_in_misc = False
    for number, cells in _lines(path, reading):
        if cells[0].startswith(_DOCUMENT_MARK):
            has_documents = True
        elif cells[0] and not cells[0].startswith("#"):
            if len(cells) > _CONLL_U_WIDTH and _BRACKETED.match(cells[_CONLL_U_WIDTH]):
                raise ValueError(
                    f"{path}, line {number}: entities are in brackets, as in CoNLL-2012; convert "
                    "them to tags such as B-PER."
                )
            columns = columns or [_Column() for _ in cells]
            for column, cell in zip(columns, cells, strict=False):
                column.add(cell)
            has_entities_in_misc = has_entities_in_misc or bool(_ENTITY_IN_MISC.search(cells[-1]))
    last = len(columns) - 1
    if last == 1 and columns[0].is_entity_tag and columns[0].types and not columns[1].is_entity_tag:
        return _Layout(1, 0, has_documents, has_entity_tags=True)
    latest_word = last - ("tags" in reading.columns)
    word = next((i for i in range(latest_word) if not columns[i].is_index), max(latest_word, 0))
    filled = [i for i in range(word + 1, last + 1) if not columns[i].is_blank]
    tag = _entity_column({i: columns[i].types for i in filled if columns[i].is_entity_tag})
    if tag and (word or columns[filled[-1]].is_entity_tag):  # with a word first, the tag is last
        return _Layout(word, tag, has_documents, has_entity_tags=True)
    if len(columns) == _CONLL_U_WIDTH and word == 1:
        tag = last if has_entities_in_misc else _PART_OF_SPEECH
        return _Layout(word, tag, has_documents, has_entities_in_misc, is_conll_u=True)
    return _Layout(word, filled[-1] if filled else -1, has_documents)


def _entity_column(types: dict[int, set[str]]) -> int | None:
    """Returns the last column of entity tags, or the first if later ones are nested in it."""
    columns = [index for index, seen in types.items() if not (seen and seen <= _CHUNKS)]
    if not columns:
        return None
    innermost = types[columns[-1]]
    outer = (i for i in columns if types[i] and (types[i] & innermost or not innermost))
    return next(outer, columns[-1])


def read_conll(path: Path, reading: Reading) -> Iterator[Record]:
    """Yields `tokens` and `tags`, whose columns are told from the whole file.

    A record is a document if `-DOCSTART-` lines mark any, and otherwise a sentence.
    """
    layout, wants_tags = _layout_of(path, reading), "tags" in reading.columns
    tokens: list[str] = []
    tags: list[str] = []
    first = size = width = 0
    opens_sentence = True

    def record() -> Record:
        return reading.record([("tokens", tokens), ("tags", tags)], f"{path}, line {first}")

    for number, cells in _lines(path, reading):
        if cells == [""] or cells[0].startswith(_DOCUMENT_MARK):
            if tokens and (cells[0] or not layout.has_documents):
                yield record()
                tokens, tags, size = [], [], 0
            opens_sentence = True
            continue
        is_comment = layout.word and cells[0].startswith("#")
        if is_comment or (layout.is_conll_u and not cells[0].isdecimal()):  # or a range of words
            continue
        width = width or len(cells)
        if len(cells) <= layout.word or (wants_tags and (len(cells) != width or width < 2)):
            raise ValueError(
                f"{path}, line {number}: it has {len(cells)} column(s), not {max(width, 2)}; give "
                "each line the same columns, with a word and its tag."
            )
        first, size = first if tokens else number, size + sum(map(len, cells)) + len(cells)
        if size > text_files.MAX_RECORD_LENGTH:
            raise text_files.too_long(f"{path}, line {first}")
        tokens.append(cells[layout.word])
        if layout.tag < len(cells):
            tags.append(layout.tag_of(cells, opens_sentence))
        opens_sentence = False
    if tokens:
        yield record()
