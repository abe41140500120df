"""A second command reuses the programs that the first one compiled."""

import os
import subprocess
import sys

import pytest

from bigbird_ckpt.files import compilation_cache
from bigbird_ckpt.files.compilation_cache import keep_compilations


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BIGBIRD_CKPT_CACHE", str(tmp_path / "a cache"))
    monkeypatch.setenv("TF_XLA_FLAGS", "")


def test_the_users_flags_stay_and_can_turn_it_off(monkeypatch):
    plain = keep_compilations()
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=2")
    assert keep_compilations() not in (plain, None)
    assert os.environ["TF_XLA_FLAGS"].startswith("--tf_xla_auto_jit=2 --tf_xla_persistent")
    for flags in ("--tf_xla_persistent_cache_directory=", "flags.txt"):
        monkeypatch.setenv("TF_XLA_FLAGS", flags)
        assert keep_compilations() is None and os.environ["TF_XLA_FLAGS"] == flags


def test_a_folder_that_cannot_be_made_is_done_without(tmp_path):
    (tmp_path / "a cache").touch()
    assert keep_compilations() is None and not os.environ["TF_XLA_FLAGS"]


def test_the_oldest_programs_make_room(monkeypatch):
    folder = keep_compilations()
    for age in range(3):
        (folder / str(age)).write_bytes(bytes(10))
        os.utime(folder / str(age), (0, 1000 - age))
    monkeypatch.setattr(compilation_cache, "_MOST_BYTES", 25)
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    assert sorted(file.name for file in keep_compilations().iterdir()) == ["0", "1"]


def test_programs_that_are_cut_short_are_deleted(monkeypatch):
    folder, whole = keep_compilations(), b"\x0a\x02ab\x1a\x03xyz"
    for size in range(len(whole) + 1):
        (folder / f"{size}.pb").write_bytes(whole[:size])
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    assert [file.read_bytes() for file in keep_compilations().iterdir()] == [whole]


def test_a_full_disk_is_only_read(monkeypatch):
    monkeypatch.setattr(compilation_cache, "_LEAST_FREE_BYTES", 2**70)
    assert keep_compilations() and os.environ["TF_XLA_FLAGS"].endswith("read_only=true")


@pytest.mark.slow
def test_a_second_run_compiles_nothing_and_trains_the_same(
    tmp_path, small_flags, state_of, assert_same
):
    (tmp_path / "train.csv").write_text("text,label\na cat,0\na dog,1\n")
    flags = f"{small_flags} --use_gradient_checkpointing --num_train_steps=1 --num_warmup_steps=0"

    def run(name):
        line = [sys.executable, "-m", "bigbird_ckpt", "classify", *flags.split()]
        line += [f"--data_dir={tmp_path}", f"--output_dir={tmp_path / name}"]
        return subprocess.run(line, capture_output=True, text=True).stderr

    def programs():
        return {file: file.stat().st_mtime_ns for file in tmp_path.glob("a cache/xla/*/*")}

    printed, first = run("first"), programs()
    assert first, printed
    run("second")
    assert programs() == first
    assert_same(state_of(tmp_path / "second"), state_of(tmp_path / "first"), 0)
    for file in first:
        file.write_bytes(file.read_bytes()[:99])
    assert "Starting again" not in run("third")
    assert_same(state_of(tmp_path / "third"), state_of(tmp_path / "first"), 0)
    for file in first:
        file.write_bytes(b"\x1a\x01x")  # whole, but no program
    assert "Starting again without them" in run("fourth")
    assert_same(state_of(tmp_path / "fourth"), state_of(tmp_path / "first"), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [lambda x: x.replace(b"\x7fELF", bytes(4)), lambda x: x + b"\x1a\x01x"],
    ids=["code", "program"],
)
def test_tensorflows_own_words_for_a_damaged_program_are_known(damage):
    script = "import tensorflow as tf; tf.function(tf.tanh, jit_compile=True)(tf.ones([4]))"
    folder = keep_compilations()
    subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    error = printed.rpartition("InternalError: ")[2]
    assert "InternalError: " in printed and compilation_cache.is_from_cache(error, folder), printed
