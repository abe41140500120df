"""What a new run takes over from the model that it starts from."""

import dataclasses
import json
from pathlib import Path

import pytest
import tokenizers

from bigbird_ckpt import from_pretrained, save_pretrained
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.pretrained.sources import open_source
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training import inheritance
from bigbird_ckpt.training.task import task_class

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN, BERT = FIXTURES / "formats/1/run", FIXTURES / "huggingface/bert"


def resolved(source, task="classifier", **given):
    settings = inheritance.from_source(task_class(task), Settings.from_flags(given, task), source)
    return inheritance.for_fine_tuning(settings, source).params


def test_a_run_hands_on_its_length_and_to_the_same_task_its_newline():
    source = open_source(RUN)
    source = dataclasses.replace(source, flags={**source.flags, "substitute_newline": "<n>"})
    names = ("max_encoder_length", "substitute_newline")
    assert [resolved(source)[name] for name in names] == [source.length, "<n>"]
    assert [resolved(source, "answering")[name] for name in names] == [source.length, None]
    assert resolved(source, max_encoder_length=9)["max_encoder_length"] == 9 != source.length != 512


def test_an_export_hands_on_its_length(tmp_path):
    save_pretrained(from_pretrained(BERT, max_encoder_length=2048), tmp_path)
    assert resolved(open_source(tmp_path))["max_encoder_length"] == 2048


def test_the_tokenizer_that_a_run_keeps_neither_cuts_nor_pads():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "[UNK]": 1}, "[UNK]"))
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding(length=128)
    kept = json.loads(Vocabulary(tokenizer.to_str().encode()).serialized)
    assert kept["truncation"] is kept["padding"] is None and len(kept["model"]["vocab"]) == 2


@pytest.mark.parametrize("task", ["classifier", "tagging", "answering"])
def test_a_head_gets_the_same_rate_for_steps_as_for_epochs(task):
    source = open_source(BERT)
    steps, epochs = (
        resolved(source, task, **{n: 50}) for n in ("num_train_steps", "num_train_epochs")
    )
    for name in ("learning_rate", "optimizer", "scale_new_head"):
        assert steps.get(name) == epochs.get(name)
    assert steps["num_warmup_steps"] == 5 and steps.get("scale_new_head", True)
    given = resolved(source, task, learning_rate=0.5, num_warmup_steps=70)
    assert (given["optimizer"], given["num_warmup_steps"]) == ("AdamWeightDecay", 70)


def test_upstreams_checkpoints_keep_upstreams_schedule():
    params = resolved(dataclasses.replace(open_source(RUN), params={}), num_train_steps=50)
    assert (params["learning_rate"], params["num_warmup_steps"]) == (1e-5, 1000)
