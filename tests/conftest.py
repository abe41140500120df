# ruff: noqa: E402
import contextlib
import gc
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
AS_USERS = "TESTS_AS_USERS" in os.environ
if not AS_USERS:
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # an allocator that counts its bytes
    os.environ.setdefault(  # Models here are tiny, so compiling takes longer than running.
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
    )

import keras
import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from hypothesis import HealthCheck, Phase, settings

from bigbird_ckpt import cli
from bigbird_ckpt.pretrained.archive import Archive, list_archives
from bigbird_ckpt.recompute.planning import trials
from bigbird_ckpt.recompute.replay.region import Region
from bigbird_ckpt.recompute.runtime import capacity
from bigbird_ckpt.recompute.tiling import compiled as compiled_regions
from bigbird_ckpt.recompute.tiling import program_cache

if not AS_USERS:
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
    )
    # Some tests read the allocator's own count, which takes a free block whole if it is under twice
    # the request. One large pool, never touched, and running those tests first keep that rare.
    tf.raw_ops.Empty(shape=[2**29], dtype=tf.float32)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would compile for minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

MODELS = Path(__file__).parent / "fixtures/huggingface"
COMPILERS = {
    "eager": lambda f, **_: f,
    "function": tf.function,
    "jit": lambda f, **options: tf.function(f, jit_compile=True, **options),
}


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")
    parser.addoption("--deadline", type=float, help="the Unix time after which no test starts")


def pytest_itemcollected(item):
    if item.get_closest_marker("promise") and item.get_closest_marker("slow"):
        raise pytest.UsageError(
            f"{item.nodeid} checks a promise, so it cannot be left out as slow."
        )


def pytest_runtest_setup(item):
    if (deadline := item.config.getoption("--deadline")) and time.time() > deadline:
        pytest.skip("The time for tests has run out.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    must_run = item.config.getoption("--fail-on-skip") or item.get_closest_marker("promise")
    if report.skipped and must_run:
        report.outcome, report.longrepr = "failed", f"It was skipped: {report.longrepr}"
    return report


def pytest_collection_modifyitems(items):
    """Tests of memory go first: the most exact before those that leave the largest gaps."""

    def place(item):
        if ("memory",) not in [mark.args for mark in item.iter_markers("xdist_group")]:
            return (1,)
        return 0, "recompute" not in item.path.parts[-3:]

    items.sort(key=place)


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Keeps what TensorFlow and earlier tests left out of every later garbage collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_calibrations(tmp_path_factory):
    os.environ["BIGBIRD_CKPT_CACHE"] = str(tmp_path_factory.mktemp("calibrations"))


@pytest.fixture(params=COMPILERS)
def mode(request):
    return request.param


@pytest.fixture
def compiled(mode):
    """Wraps a function for the mode under test."""
    return COMPILERS[mode]


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in: ops run on the CPU, whose allocator gives the counts. Set its `size`."""
    device = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    config, card = tf.config, {"size": 2**40}

    def forget():
        compiled_regions.compiled_region.cache_clear()
        program_cache._PROGRAMS.clear()

    for name in ("get_visible_devices", "list_physical_devices"):

        def listed(kind=None, real=getattr(config, name)):  # noqa: B008
            return real(kind) + ([device] if kind in (None, "GPU") else [])

        monkeypatch.setattr(config, name, listed)
    for name in ("get_memory_info", "reset_memory_stats"):
        real = getattr(config.experimental, name)
        monkeypatch.setattr(config.experimental, name, lambda _, real=real: real("CPU:0"))
    monkeypatch.setattr(config.experimental, "get_device_details", lambda _: {"device_name": "X1"})
    monkeypatch.setattr(capacity, "_gpu_limit", lambda: capacity.held_memory() + card["size"])
    forget()
    yield card
    forget()


@pytest.fixture(scope="session")
def strategy():
    """One for all tests: two strategies in a process would reuse each other's collective keys."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture(scope="session")
def passes_alone():
    """Runs tests in a process of their own, and returns how many passed. None may fail."""

    def run(*arguments, auto_clustered=False):
        flags = {"TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
        env = os.environ | flags if auto_clustered else None
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        return int(re.findall(r"(\d+) passed", done.stdout)[-1])

    return run


def _dense(value):
    """Optimizers square a sparse gradient's rows before they add them, so that sum counts too."""
    if isinstance(value, tf.IndexedSlices):
        rows, where = tf.cast(value.values, "float64"), (value.indices, value.dense_shape)
        sums, squares = (tf.convert_to_tensor(tf.IndexedSlices(x, *where)) for x in (rows, rows**2))
        return np.stack([sums, np.sqrt(squares)])
    return None if value is None else np.asarray(tf.convert_to_tensor(value)).astype("float64")


def _assert_same(ours, plain, tolerance=1e-5):
    """The absolute tolerance shrinks with a tensor, or a small gradient could be all wrong.

    It stops at a tenth of the largest entry compared, since a true zero has that one's rounding.
    """
    ours, plain = tf.nest.flatten(ours), tf.nest.flatten(plain)
    for a, b in zip(ours, plain, strict=False):
        if all(isinstance(x, tf.Tensor | tf.IndexedSlices) for x in (a, b)):
            assert isinstance(a, tf.IndexedSlices) == isinstance(b, tf.IndexedSlices)
    ours, plain = ([*map(_dense, x)] for x in (ours, plain))
    assert len(ours) == len(plain) > 0
    sizes = [0 if x is None else np.abs(x[np.isfinite(x)]).max(initial=0) for x in plain]
    for a, b, size in zip(ours, plain, sizes, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            scale = min(max(100 * size, max(sizes) / 10), 1)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


@pytest.fixture(scope="session")
def assert_same():
    """Compares two structures of tensors, sparse gradients and Nones."""
    return _assert_same


@pytest.fixture(scope="session")
def command():
    """Runs `bigbird-ckpt` in this process, checks its status, and returns all that it printed."""

    def run(line, status=0):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            found = cli.main(line.split())
        assert found == status, output.getvalue()
        return output.getvalue()

    return run


@pytest.fixture(scope="session")
def small_flags():
    """The flags of a model of one layer, which learns a toy task in a second."""
    vocabulary = Path(__file__).parent / "fixtures/formats/1/run/vocab.model"
    return f"""
        --hidden_size=16 --intermediate_size=16 --num_attention_heads=2 --num_hidden_layers=1
        --max_encoder_length=24 --max_position_embeddings=24 --initializer_range=0.2 --nojit_compile
        --vocab_model_file={vocabulary} --learning_rate=0.02 --hidden_dropout_prob=0
    """


@pytest.fixture
def hub_model(tmp_path):
    """Copies a small Hugging Face model, and gives it a tokenizer whose words are w0 to w29.

    Keywords change its `config.json`, and `files` adds other JSON files or entries to them.
    """

    def make(name, files=(), special=("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"), **config):
        pad, folder = special[0], Path(tempfile.mkdtemp(dir=tmp_path))
        shutil.copytree(MODELS / name, folder, dirs_exist_ok=True)
        if name in ("roberta", "tagger"):  # whose config has the padding id 1
            special = (special[1], special[0], *special[2:])
        ids = {piece: i for i, piece in enumerate([*special, *(f"w{i}" for i in range(30))])}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens(list(special))
        ends = (("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
        tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
        tokenizer.save(str(folder / "tokenizer.json"))
        usual = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": pad}
        (folder / "tokenizer_config.json").write_text(json.dumps(usual))
        for file, content in {"config.json": config, **dict(files)}.items():
            (path := folder / file).parent.mkdir(exist_ok=True)
            if path.exists() and isinstance(content, dict):
                content = json.loads(path.read_text()) | content
            path.write_text(json.dumps(content))
        return folder

    return make


@pytest.fixture(scope="session")
def words():
    """Gives a text of this many of `hub_model`'s words."""
    return lambda count, seed=0: " ".join(
        f"w{i}" for i in np.random.RandomState([count, seed]).randint(30, size=count)
    )


def _is_in_trial():
    return threading.current_thread().name.startswith(trials.THREAD)


@pytest.fixture
def replays(monkeypatch):
    """Collects the names of the regions that run again, as they do, but not in the planner."""
    names, replay = [], Region._replay

    def noted(region, *arguments):
        if not _is_in_trial():
            names.append(region._name)
        return replay(region, *arguments)

    monkeypatch.setattr(Region, "_replay", noted)
    return names


@pytest.fixture
def note_backward_passes(monkeypatch, replays):
    """Gives a function that adds a label to `replays` for each tiled backward pass of a module."""

    def note(module, label):
        attach = module.differentiable_again

        def noted(results, replay, variable, constants, *others):
            # The vocabulary loss is tiled under any policy.
            if "labels" not in constants and not _is_in_trial():
                replays.append(label)
            return attach(results, replay, variable, constants, *others)

        monkeypatch.setattr(module, "differentiable_again", noted)
        return replays

    return note


@pytest.fixture
def recomputations(note_backward_passes):
    """Like `replays`, with "compiled" for each backward pass of a tiled or selective region."""
    return note_backward_passes(compiled_regions, "compiled")


@pytest.fixture(scope="session")
def state_of():
    """Reads the arrays of a run's newest checkpoint."""

    def read(folder):
        archive = Archive(list_archives(folder / "checkpoints")[-1])
        return {name: archive.read(name) for name in archive.names}

    return read


@pytest.fixture
def python_peak():
    """Gives a function that runs some work, and returns the most bytes that Python held for it."""

    def measure(work):
        tracemalloc.start()
        try:
            # The table of interned strings takes megabytes when it grows. Have it grow beforehand.
            for number in range(10**6):
                sys.intern(f"filler {number}")
                if tracemalloc.get_traced_memory()[0] > 2**19:
                    break
            tracemalloc.clear_traces()
            work()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure
