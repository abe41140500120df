"""No score comes from a document that was trained on, whatever happens to the files."""

import json
import shutil

import pytest

from bigbird_ckpt.commands.table import COMMANDS
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.data import holdout
from bigbird_ckpt.pretrained import archive
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.resolution import resolve
from bigbird_ckpt.training.storage import run_folder
from bigbird_ckpt.training.task import task_class

pytestmark = pytest.mark.xdist_group("partition")  # they share a trained run


def write(path, numbers):
    path.parent.mkdir(exist_ok=True)
    rows = (f"{n} {'cat' if n % 2 else 'ox'},{n % 2}\n" for n in numbers)
    path.write_text("text,label\n" + "".join(rows))
    return path


def planned(line, folder):
    name, *words = line.split()
    params = COMMANDS[name].params(words)
    task = params.pop("task")
    return resolve(task_class(task), Settings.from_params(params | {"replicas": 1}, task), folder)


def numbers(part):
    return {int(record.text("text").split()[0]) for record in part.records}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, command, small_flags):
    root = tmp_path_factory.mktemp("partition")
    flags = f"--data_dir={write(root / 'reviews.csv', range(100))} --output_dir={root}/run"
    command(f"classify {flags} {small_flags} --num_train_epochs=2 --train_batch_size=32")
    return root


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "run", tmp_path / "run")


@pytest.fixture(scope="module")
def held(trained):
    job = planned(f"classify --data_dir={trained}/reviews.csv", trained / "run")
    assert len(numbers(job.validation)) == 10
    return numbers(job.validation)


def test_a_row_stays_on_its_side_when_the_file_grows_and_moves(run, tmp_path, held):
    data = write(tmp_path / "more.csv", reversed(range(120)))
    for start in (run, tmp_path / "next"):
        flags = f"--data_dir={data} --seed=5 --num_train_epochs=3 --max_encoder_length=24"
        job = planned(
            f"classify {flags} --init_checkpoint={run}" if start != run else f"classify {flags}",
            start,
        )
        now = numbers(job.validation)
        assert len(now) == 12 and now - {*range(100, 120)} == held
        assert numbers(job.train) == {*range(120)} - now


def test_evaluation_goes_by_content_and_not_by_name(run, tmp_path, held):
    def scored(name, rows):
        data = write(tmp_path / name, rows)
        return numbers(
            planned(f"classify --data_dir={data} --nodo_train --do_eval", run).evaluation
        )

    assert scored("2025/reviews.csv", range(200, 230)) == {*range(200, 230)}
    assert scored("renamed.csv", range(105)) == held | {*range(100, 105)}
    with pytest.raises(ValueError, match="trained on every document"):
        scored("rest.csv", {*range(100)} - held)


def test_a_run_that_held_nothing_out_has_nothing_to_score(tmp_path, command, small_flags):
    line = f"classify --data_dir={write(tmp_path / 'a.csv', range(60))} --output_dir={tmp_path}/run"
    command(f"{line} {small_flags} --num_train_steps=1")
    assert "trained on every document" in command(f"{line} --nodo_train --do_eval", 1)
    assert "nothing to score" in command(f"{line} --num_train_steps=2 --do_eval", 1)


def test_training_documents_are_left_out_of_other_splits(tmp_path, small_flags):
    for name, rows in (("train", range(8)), ("validation", range(4)), ("test", range(6, 11))):
        write(tmp_path / f"{name}.csv", rows)
    line = f"classify --data_dir={tmp_path} {small_flags} --num_train_epochs=1 --do_eval"
    job = planned(line, tmp_path / "run")
    assert numbers(job.evaluation) == {8, 9, 10}
    assert job.validation.is_trained_on and not job.evaluation.is_trained_on


def test_questions_are_held_out_with_their_whole_context(tmp_path, small_flags):
    rows = ({"question": f"{n}", "context": f"the ox {n % 10}", "answers": "ox"} for n in range(50))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = planned(
        f"answer --data_dir={tmp_path}/a.jsonl {small_flags} --num_train_epochs=1", tmp_path
    )
    train, held = (
        [x.text("context") for x in part.records] for part in (job.train, job.validation)
    )
    assert len(held) == 5 and not {*held} & {*train}


def test_a_finished_run_refuses_new_data(run, tmp_path, command):
    data = write(tmp_path / "new.csv", range(200, 260))
    printed = command(f"classify --data_dir={data} --output_dir={run}", 1)
    assert "has ended" in printed and "accuracy" not in printed


def test_the_figures_are_those_of_the_validation_data_that_is_given(run, tmp_path, command, held):
    write(tmp_path / "train.csv", sorted({*range(100)} - held))
    write(tmp_path / "validation.csv", range(200, 204))
    assert "examples: 4\n" in command(f"classify --data_dir={tmp_path} --output_dir={run}")


def test_a_run_with_no_ledger_keeps_its_split_or_says_why_not(
    tmp_path, monkeypatch, command, small_flags
):
    data, run, save = write(tmp_path / "a.csv", range(40)), tmp_path / "run", archive.write_archive

    def by_position(records, _, stratum, share, seed, ledger):
        return holdout.divided(records, holdout.held_by_position(records, stratum, share, seed))

    def without_ledger(path, arrays, *rest):
        save(path, (x for x in arrays if not x[0].startswith("documents/")), *rest)

    with monkeypatch.context() as patch:
        patch.setattr(holdout, "hold_out", by_position)
        patch.setattr(archive, "write_archive", without_ledger)
        command(f"classify --data_dir={data} --output_dir={run} {small_flags} --num_train_epochs=1")
    held = {*holdout.held_by_position(range(40), lambda x: x % 2, 0.1, 0).nonzero()[0]}
    assert numbers(planned(f"classify --data_dir={data}", run).validation) == held
    more = write(tmp_path / "more.csv", range(42))
    job = planned(f"classify --data_dir={more} --nodo_train --do_eval", run)
    assert numbers(job.evaluation) == held | {40, 41}
    with pytest.raises(ValueError, match="does not list the documents.*Give that data as it was"):
        planned(f"classify --data_dir={write(data, range(50))}", run)


@pytest.mark.parametrize("name", ["vocab.model", "classifier.config", "eval_results.json"])
def test_a_run_replaces_no_file_of_the_users(tmp_path, command, small_flags, name):
    (tmp_path / name).write_text("mine")
    line = f"classify --data_dir={write(tmp_path / 'a.csv', range(20))} --output_dir={tmp_path}"
    assert "would replace" in command(f"{line} {small_flags} --num_train_steps=1 --do_eval", 1)
    assert (tmp_path / name).read_text() == "mine"


def test_the_runs_own_vocabulary_may_lie_in_its_folder(trained, tmp_path):
    vocabulary = Vocabulary.from_file(shutil.copy(trained / "run/vocab.model", tmp_path))
    run_folder.check_vocabulary(tmp_path, vocabulary)
    with pytest.raises(ValueError, match="would replace"):
        run_folder.check_vocabulary(tmp_path, Vocabulary.train(["other text"], 512))
