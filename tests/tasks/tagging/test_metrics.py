"""Entities and their figures agree with seqeval's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics import classification_report
from seqeval.metrics.sequence_labeling import get_entities

from bigbird_ckpt.tasks.tagging.metrics import EntityCounts
from bigbird_ckpt.tasks.tagging.tags import entities_of

TAGS = st.sampled_from(["O", *(f"{place}-{x}" for place in "BIES" for x in ("PER", "WORK-ART"))])


@given(st.lists(TAGS, max_size=12))
def test_any_row_of_tags_marks_the_same_entities(tags):
    assert [(x.label, x.start, x.end - 1) for x in entities_of(tags)] == get_entities(tags)


@settings(max_examples=40)
@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), max_size=3))
def test_the_figures_are_the_same(documents):
    documents = [[("B-PER", "B-PER")], *documents]  # seqeval needs an entity
    true, predicted = ([[pair[side] for pair in x] for x in documents] for side in (0, 1))
    counts = EntityCounts()
    for both in zip(true, predicted, strict=True):
        counts.add(*map(entities_of, both))
    theirs = classification_report(true, predicted, output_dict=True, zero_division=0)
    assert {*counts.by_label()} == {name for name in theirs if not name.endswith(" avg")}
    for name, ours in (*counts.by_label().items(), ("micro avg", counts.overall())):
        assert [*ours.values()] == pytest.approx([*theirs[name].values()][: len(ours)])
