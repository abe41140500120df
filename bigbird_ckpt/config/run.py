"""The settings that the runs of all tasks share, besides those of the model."""

from collections.abc import Sequence

from bigbird_ckpt.config.fields import Inherit, Resume, SettingGroup, setting
from bigbird_ckpt.config.model import InputSizes


# fmt: off
class RunSettings(SettingGroup):
    """What a run does, and what it keeps."""

    output_dir: str | None = setting(None, "Folder of the run. Using it again resumes the run.")
    init_checkpoint: str | None = setting(
        None, "Starting weights: a Hugging Face model's name or folder, a run's folder or "
        "checkpoint, or a name-based TF checkpoint.", Resume.TRAINING)
    presets: str | None = setting(
        None, "Flags in one text, as a launcher gives them. Your own flags, the model of "
        "init_checkpoint and a stored run overrule them.")
    start_fingerprint: str | None = setting(
        None, "A checksum of the weights that the run started from, or random.", is_flag=False)
    splits: str | None = setting(
        None, "How the weights' trainings held documents out, as JSON.", is_flag=False)
    do_train: bool = setting(True, "Train.")
    do_eval: bool = setting(False, "Score the evaluation examples and write eval_results.json.")
    do_export: bool = setting(False, "Write the model into the run's folder.")
    export_format: str = setting(
        "saved_model", "What do_export writes: export, huggingface or peft.",
        choices=("saved_model", "huggingface", "peft"))
    eval_batch_size: int = setting(
        8, "Examples that each device scores at a time.", Resume.FREE, low=1)
    max_eval_steps: int | None = setting(
        None, "Most batches to score. Unset or 0, all.", low=0, fine_tuning_default=0)
    seed: int = setting(
        0, "Seed of the weights, dropout and data order.", Resume.TRAINING, low=0, high=2**31 - 1)
    save_checkpoints_steps: int = setting(1000, "Updates between checkpoints.", low=1)
    save_checkpoints_secs: int | None = setting(
        None, "Also save once the last checkpoint is this many seconds old. Unset or 0, never.",
        low=0, fine_tuning_default=900)
    keep_checkpoint_max: int = setting(
        5, "How many of the newest checkpoints to keep.", low=1, fine_tuning_default=2)


class DataSettings(InputSizes):
    """Where the documents are, and how their text becomes ids."""

    data_dir: str | None = setting(
        None, "One file, a folder with train.* and the evaluation's files, or tfds://NAME.")
    encoding: str | None = setting(
        None, "The encoding of text files. Unset, UTF-8 or what is detected.")
    validation_share: float = setting(
        0.1, "Share of the examples held out if there is no validation.*.", Resume.FREE,
        low=0, high=0.5)
    text_column: str | None = setting(
        None, "The column or field of the documents. Unset, text; in summarization, document.",
        Resume.FREE)
    vocab_model_file: str | None = setting(
        None, "A SentencePiece model, a tokenizer.json, gpt2 or pegasus. Unset, init_checkpoint's, "
        "or else one is trained on the data.")
    substitute_newline: str | None = setting(
        None, "Text that replaces each newline.", Resume.KEPT, Inherit.SAME_TASK)
    has_long_documents: bool = setting(
        False, "Whether some training examples consist of several windows.", is_flag=False)


class MemorySettings(SettingGroup):
    """How a step runs. `Settings.policy` is what those about recomputation come to."""

    use_gradient_checkpointing: bool = setting(
        False, "Recompute activations in the backward pass instead of keeping them.", Resume.MEMORY)
    recompute_granularity: str | None = setting(
        None, "tiled (what use_gradient_checkpointing picks), full, selective, or one for each "
        "layer, as in selective*4,full*8.", Resume.MEMORY)
    recompute_modules: str | None = setting(
        None, "What selective recomputes: any of core_attn (the default), mlp and layernorm.",
        Resume.MEMORY)
    recompute_activations: bool = setting(
        False, "Short for recompute_granularity=selective.", Resume.MEMORY)
    recompute_method: str | None = setting(
        None, "Groups of recompute_num_layers layers (uniform), or only that many (block).",
        Resume.MEMORY, choices=("uniform", "block"))
    recompute_num_layers: int | None = setting(
        None, "The number that recompute_method needs.", Resume.MEMORY)
    recompute_nested_groups: str | None = setting(
        None, "Layers in groups that are recomputed around all that, outermost first, as in 16,4.",
        Resume.MEMORY)
    recompute_tile_size: int | None = setting(
        None, "Tokens recomputed at a time when tiled.", Resume.MEMORY, low=1)
    offload_saved_activations: bool = setting(
        False, "Keep the saved inputs in host memory.", Resume.MEMORY)
    recompute_memory_budget: str | None = setting(
        None, "Pick the fastest policy whose step fits in this, as in 700MiB, 6GB or auto.",
        Resume.BUDGET)
    memory_limit: str | int | None = setting(
        None, "Keep the whole process below this, as in 2300MiB, with the same results.",
        Resume.BUDGET)
    micro_batch_size: int | None = setting(
        None, "Examples in one pass, with the results of the whole batch. Unset, all of it.",
        Resume.MEMORY, low=1)
    precision: str = setting(
        "float32", "Keras dtype policy. Weights stay in float32.", Resume.TRAINING,
        choices=("float32", "mixed_bfloat16", "mixed_float16"))
    jit_compile: bool | None = setting(
        None, "Compile whole steps with XLA. Unset, on without tiling, offloading or a budget.",
        Resume.MEMORY)


class LoraSettings(SettingGroup):
    """Whether small adapters are trained in place of the model's weights."""

    lora_rank: int | None = setting(
        None, "Freeze the model and train adapters of this rank.", Resume.FIXED, low=1)
    lora_alpha: float | None = setting(
        None, "Adapters count alpha / rank times. Unset, twice the rank.", Resume.FIXED, low=0)
    lora_targets: list[str] | str | None = setting(
        None, "Any of query, key, value, projection, expand and contract, or all. Unset, query and "
        "value.", Resume.FIXED)


class OptimizerSettings(LoraSettings):
    """Which weights are updated, how often, and by how much."""

    train_batch_size: int = setting(
        8, "Examples in one pass of each data-parallel replica.", Resume.SCHEDULE, low=1,
        fine_tuning_default=8)
    gradient_accumulation_steps: int = setting(
        1, "Batches averaged into one update.", Resume.SCHEDULE, low=1)
    num_train_epochs: float | None = setting(
        None, "Passes over the examples. Turns on validation and the defaults for fine-tuning.",
        Resume.SCHEDULE, low=0)
    early_stopping_patience: int | None = setting(
        None, "Stop after this many epochs in a row with no better validation score.",
        Resume.SCHEDULE, low=1)
    num_train_steps: int = setting(16000, "Updates in the whole run.", Resume.SCHEDULE, low=1)
    num_warmup_steps: int = setting(
        1000, "Updates over which the rate rises from 0.", Resume.SCHEDULE, low=0)
    warmup_ratio: float | None = setting(
        None, "The warm-up as a share of the run.", Resume.SCHEDULE, low=0, high=1,
        fine_tuning_default=0.1)
    lr_schedule: str = setting(
        "linear", "How the rate falls after the warm-up.", Resume.SCHEDULE,
        choices=("linear", "rsqrt", "constant"), fine_tuning_default="linear")
    max_grad_norm: float = setting(
        0.0, "Clip the gradients to this global norm. 0 does not.", Resume.SCHEDULE, low=0,
        fine_tuning_default=1.0)
    num_frozen_layers: int | None = setting(
        None, "Leave the embeddings and this many first encoder layers untrained.",
        Resume.OPTIMIZER, low=0)
    optimizer: str = setting(
        "AdamWeightDecay", "AdamWeightDecay, AdamW, AdamW8bit, Adafactor, Adam or SGD.",
        Resume.OPTIMIZER, fine_tuning_default="AdamW")
    learning_rate: float = setting(
        1e-5, "Learning rate before warm-up and decay.", Resume.SCHEDULE, low=0,
        fine_tuning_default=3e-5)  # at a width of 768, and without LoRA
    weight_decay_rate: float = setting(
        0.01, "Weight decay of the AdamW kinds.", Resume.SCHEDULE, low=0, fine_tuning_default=0.01)
    optimizer_beta1: float = setting(
        0.9, "Decay of Adam's mean gradient.", Resume.SCHEDULE, low=0, high=1)
    optimizer_beta2: float = setting(
        0.999, "Decay of Adam's mean squared gradient.", Resume.SCHEDULE, low=0, high=1)
    optimizer_epsilon: float = setting(1e-6, "Added to Adam's denominator.", Resume.SCHEDULE, low=0)
    replicas: int = setting(
        1, "The data-parallel replicas that each add a batch to an update.", Resume.TRAINING,
        is_flag=False)


class TpuSettings(SettingGroup):
    """Which TPU runs the steps."""

    use_tpu: bool = setting(False, "Train with TPUStrategy.")
    tpu_name: str | None = setting(None, "The TPU's name or address. Unset, this machine's own.")
    tpu_zone: str | None = setting(None, "The TPU's zone.")
    gcp_project: str | None = setting(None, "The TPU's project.")
    tpu_job_name: str | None = setting(None, "The name of the TPU's job. Unset, worker.")
    master: str | None = setting(None, "The TPU's address, in place of tpu_name.")
    num_tpu_cores: int = setting(8, "If given, it is checked against the TPU.", low=1)
    iterations_per_loop: str = setting("1000", "Accepted for Google's scripts; it has no effect.")


class DeviceSettings(TpuSettings):
    """Which devices run the steps."""

    num_cpu_devices: int | None = setting(
        None, "Split the CPU into this many devices, and train on them.", low=1, high=1024)
    tensor_parallel_size: int = setting(1, "Devices that share a layer's heads and columns.", low=1)
    distribute_saved_activations: bool = setting(
        False, "Let each of those keep only its share of the saved inputs.")
    worker_timeout: int = setting(1800, "Seconds to wait for another worker of TF_CONFIG.", low=1)
    given_flags: Sequence[str] = setting((), "The settings that the user chose.", is_flag=False)
