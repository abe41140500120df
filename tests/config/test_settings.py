"""Each setting has one declaration, from which its flag and its stored form follow."""

import collections
import dataclasses

import pytest

from bigbird_ckpt.config import flag_table, model, run, tasks
from bigbird_ckpt.config.fields import SettingGroup
from bigbird_ckpt.config.migration import migrated


def test_each_setting_is_declared_once_and_each_flag_is_listed():
    values = (x for module in (model, run, tasks) for x in vars(module).values())
    groups = {x for x in values if isinstance(x, type) and issubclass(x, SettingGroup)}
    fields = {field for group in groups - {SettingGroup} for field in dataclasses.fields(group)}
    assert max(collections.Counter(field.name for field in fields).values()) == 1
    flags = {field.name for field in fields if field.metadata["setting"].is_flag}
    assert flags == {flag.name for flag in flag_table.flags_of(None)}


def test_a_flag_has_the_type_of_its_field():
    types = {flag.name: flag.value_type for flag in flag_table.flags_of(None)}
    names = ("lora_rank", "lora_alpha", "lora_targets", "jit_compile", "hidden_act")
    assert [types[name] for name in names] == [int, float, list, bool, str]


def test_stored_settings_get_an_architecture_and_lose_the_pattern_of_the_padding():
    stored = {"attention_type": "block_sparse", "attention_rules": "huggingface"}
    added = {"architecture": "bigbird", "has_decoder": True}
    for former in ({}, {"pattern_length": "input"}):
        with pytest.warns(UserWarning, match="pattern of its own length"):
            assert migrated(stored | former, "summarization") == stored | added
    assert migrated(stored | added) == stored | added
    assert migrated({"pad_id": 1, "type_vocab_size": 1})["family"] == "roberta"
