"""A file that cannot be fetched is not one that the model lacks."""

import types

import huggingface_hub
import pytest

from bigbird_ckpt.files.hub import ModelFiles


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub from which no file arrives. It lists its files while `is_online`."""
    state = types.SimpleNamespace(is_online=False)

    def download(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no file")

    def model_info(*_, **__):
        if not state.is_online:
            raise ConnectionError
        return types.SimpleNamespace(siblings=[types.SimpleNamespace(rfilename="modules.json")])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("BIGBIRD_CKPT_CACHE", str(tmp_path / "ours"))
    return state


def test_offline_only_a_file_that_the_cache_knows_to_be_absent_is_none(hub, tmp_path):
    (absent := tmp_path / "models--owner--model/.no_exist/main").mkdir(parents=True)
    (absent / "vocab.txt").touch()
    assert ModelFiles("owner/model").find("vocab.txt") is None
    with pytest.raises(ValueError, match="its modules.json cannot be fetched"):
        ModelFiles("owner/model").find("modules.json")


def test_the_repositorys_listing_decides_and_serves_offline_later(hub):
    for is_online in (True, False):
        hub.is_online = is_online
        assert ModelFiles("owner/model").find("vocab.txt") is None
        with pytest.raises(ValueError, match="its modules.json cannot be fetched"):
            ModelFiles("owner/model").find("modules.json")
