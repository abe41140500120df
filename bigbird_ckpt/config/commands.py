"""The settings of the commands that train nothing."""

from bigbird_ckpt.config.fields import SettingGroup, setting
from bigbird_ckpt.config.task_table import TRAINED_TASKS


# fmt: off
class DocumentSettings(SettingGroup):
    """The model that answers, the documents that it gets, and where the answers go."""

    run_dir: str | None = setting(
        None, "A run's output_dir, whose best model answers, or a checkpoint in it.")
    init_checkpoint: str | None = setting(
        None, "In place of a run: a Hugging Face model's name or folder, or a .keras file.")
    input_file: str | None = setting(
        None, "A file in any format of training, .txt with a document a line, or a folder with a "
        "text file for each document.")
    id_column: str | None = setting(
        None, "The column or field to repeat in the output. Unset, id if it exists.")
    output_file: str | None = setting(
        None, "A .jsonl, .json, .csv, .tsv, .xlsx or .parquet to write. Unset, standard output.")


class EmbedSettings(DocumentSettings):
    """The same for `embed`, with the text that goes before each document."""

    output_file: str | None = setting(
        None, "A .npy, .parquet or .jsonl to write. Unset, standard output.")
    prompt: str | None = setting(
        None, "Text to put before each document, such as 'passage: ' for an E5 model.")
    prompt_name: str | None = setting(
        None, "In place of that, the name of one of the model's own prompts.")
    passages: bool = setting(
        False, "Write a vector for each window of a document, with its offsets in characters.")


class PlanSettings(SettingGroup):
    """What `plan` takes besides the flags of a run."""

    task: str = setting(
        "classifier", "The model to plan for. Flags left out have its defaults.",
        choices=tuple(TRAINED_TASKS))
    plot: str | None = setting(None, "PNG file to draw the plan in.")


class DemoSettings(SettingGroup):
    """What `demo` takes."""

    output_dir: str | None = setting(None, "Folder to keep the run in. Unset, none is kept.")
