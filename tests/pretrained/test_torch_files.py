"""Files from `torch.save` give their tensors, and nothing else in them is understood."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bigbird_ckpt import from_pretrained
from bigbird_ckpt.pretrained.huggingface.torch_files import list_torch_tensors

MODELS = Path(__file__).parents[1] / "fixtures/huggingface"


@pytest.mark.parametrize("form", ["zip", "older"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_both_forms_give_the_weights_of_the_safetensors(copied, form, is_sharded):
    folder, name = copied("bart"), "shard.bin" if is_sharded else "pytorch_model.bin"
    (folder / "model.safetensors").unlink()
    shutil.copy(MODELS / f"bart.{form}.bin", folder / name)
    if is_sharded:
        index = {"weight_map": dict.fromkeys(list_torch_tensors(folder / name), name)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    ours, expected = (from_pretrained(path).weights for path in (folder, MODELS / "bart"))
    for weight, same in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(weight, same, weight.path)


def rewritten(path, change):
    with zipfile.ZipFile(MODELS / "bart.zip.bin") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("form", ["zip", "older"])
def test_code_is_refused_by_name_and_never_run(tmp_path, form):
    content, path = pickle.dumps({"weight": Touch(tmp_path / "ran")}), tmp_path / "model.bin"
    if form == "zip":
        rewritten(path, lambda name, old: content if name.endswith("data.pkl") else old)
    else:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=r"names pathlib\S*touch, and no code"):
        list_torch_tensors(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("data/0", lambda old: old[:-4], "storage 0 does not have its stated size"),
        ("data.pkl", lambda old: old.replace(b"K(K\x08\x86", b"K)K\x08\x86"), "reaches beyond"),
        ("data.pkl", lambda _: b"\x80\x02}r\xff\xff\xff\x7f.", "too large"),
        ("data.pkl", lambda _: b"\x80\x04\x8e" + bytes([255] * 7 + [0]), "damaged"),
        ("data.pkl", lambda _: pickle.dumps({"step": 3}), "'step' is no tensor"),
    ],
)
def test_sizes_are_checked_before_anything_is_read(tmp_path, member, change, message):
    path = rewritten(tmp_path / "model.bin", lambda n, x: change(x) if n.endswith(member) else x)
    with pytest.raises(ValueError, match=message):
        list_torch_tensors(path)


@given(st.sampled_from(["zip", "older"]), st.floats(0, 0.999))
def test_a_file_that_is_cut_short_is_called_damaged(tmp_path, form, share):
    content = (MODELS / f"bart.{form}.bin").read_bytes()
    (tmp_path / "model.bin").write_bytes(content[: int(share * len(content))])
    with pytest.raises(ValueError, match="is damaged"):
        list_torch_tensors(tmp_path / "model.bin")
