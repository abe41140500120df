"""Each setting has one declaration, from which its flag and its stored form follow."""

import collections
import dataclasses

import pytest

from bigbird_ckpt.config import flag_table, model, run, tasks
from bigbird_ckpt.config.fields import SettingGroup
from bigbird_ckpt.config.migration import migrated
from bigbird_ckpt.config.settings import Settings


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


def test_an_update_keeps_the_users_own_keys_and_refuses_a_name_that_is_no_setting():
    settings = Settings.from_flags({"mine": 1}, "classifier")
    changed = settings.replace(seed=3, has_long_documents=True)
    assert (changed.run.seed, changed.data.has_long_documents, settings.run.seed) == (3, True, 0)
    assert changed.params["mine"] == 1 and changed.given == settings.given
    assert settings.replace(architecture="modernbert", end_id=2).params["end_id"] == 2
    with pytest.raises(TypeError, match="no setting 'sead'"):
        settings.replace(sead=3)


def test_settings_know_who_decided_them():
    flags = {"seed": 3, "presets": "--seed=4 --learning_rate=0.5"}
    settings = Settings.from_flags(flags, "classifier")
    assert settings.given - settings.chosen == {"learning_rate"}
    filled = settings.with_defaults(seed=5, learning_rate=0.1, optimizer="SGD")
    assert (filled.run.seed, filled.optimizer.learning_rate) == (3, 0.5)
    assert (filled.optimizer.optimizer, filled.derived) == ("SGD", {"optimizer"})
    plain = settings.without_presets(["seed", "learning_rate"])
    assert (plain.run.seed, plain.optimizer.learning_rate, plain.given) == (3, 1e-5, set(flags))


def test_a_model_is_checked_only_once_it_is_read():
    settings = Settings.from_flags({"num_attention_heads": 5}, "classifier")
    assert settings.replace(hidden_size=20).model.num_attention_heads == 5
    with pytest.raises(ValueError, match="must be a multiple"):
        _ = settings.model


def test_stored_settings_get_an_architecture_and_lose_the_pattern_of_the_padding():
    stored = {"attention_type": "block_sparse", "attention_rules": "huggingface"}
    added = {"architecture": "bigbird", "has_decoder": True}
    for former in ({}, {"pattern_length": "input"}):
        with pytest.warns(UserWarning, match="pattern of its own length"):
            assert migrated(stored | former, "summarization") == stored | added
    assert migrated(stored | added) == stored | added
    assert migrated({"pad_id": 1, "type_vocab_size": 1})["family"] == "roberta"
