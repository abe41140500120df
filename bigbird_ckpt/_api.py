"""The public names. Importing them also registers our layers for Keras' loaders."""

from bigbird_ckpt.answering import model as _registers_answering  # noqa: F401
from bigbird_ckpt.core.modeling import BertModel, TransformerModel
from bigbird_ckpt.optimizers.adam_8bit import AdamW8bit
from bigbird_ckpt.plan import MemoryPlan, plan_memory
from bigbird_ckpt.pretrain import model as _registers_pretraining  # noqa: F401
from bigbird_ckpt.pretrained.hub_export import save_pretrained
from bigbird_ckpt.pretrained.loading import load_weights
from bigbird_ckpt.pretrained.peft_export import save_adapter
from bigbird_ckpt.pretrained.sources import load_vocabulary
from bigbird_ckpt.recompute.layers.check import (
    RecomputeReport,
    check_recomputation,
    recomputation_report,
)
from bigbird_ckpt.recompute.layers.enable import disable_recomputation, enable_recomputation
from bigbird_ckpt.recompute.layers.functions import recompute_grad
from bigbird_ckpt.recompute.layers.layer_classes import add_gradient_recomputation
from bigbird_ckpt.recompute.layers.tiled_layer import Tiled
from bigbird_ckpt.recompute.layers.wrapper import Recompute
from bigbird_ckpt.recompute.planning.keras_stacks import RecomputedLayers
from bigbird_ckpt.recompute.planning.planner import BudgetError
from bigbird_ckpt.recompute.policies.policy import RecomputePolicy
from bigbird_ckpt.recompute.replay.context import RecomputeContext, get_recompute_context
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout, stateless_dropout
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.tiling.vocabulary_loss import vocabulary_loss
from bigbird_ckpt.tagging import model as _registers_tagging  # noqa: F401
from bigbird_ckpt.tasks import from_pretrained
from bigbird_ckpt.text_models.embedder import TextEmbedder
from bigbird_ckpt.text_models.models import (
    MaskedLanguageModel,
    QuestionAnswerer,
    Summarizer,
    TextClassifier,
    TextTagger,
)
from bigbird_ckpt.training.stepping.strategies import MultiWorkerStrategy

__all__ = [
    "AdamW8bit",
    "BertModel",
    "BudgetError",
    "MaskedLanguageModel",
    "MemoryPlan",
    "MultiWorkerStrategy",
    "QuestionAnswerer",
    "Recompute",
    "RecomputeContext",
    "RecomputeError",
    "RecomputePolicy",
    "RecomputeReport",
    "RecomputedLayers",
    "RecomputingDropout",
    "Summarizer",
    "TextClassifier",
    "TextEmbedder",
    "TextTagger",
    "Tiled",
    "TransformerModel",
    "add_gradient_recomputation",
    "check_recomputation",
    "disable_recomputation",
    "enable_recomputation",
    "from_pretrained",
    "get_recompute_context",
    "load_vocabulary",
    "load_weights",
    "plan_memory",
    "recomputation_report",
    "recompute_grad",
    "save_adapter",
    "save_pretrained",
    "stateless_dropout",
    "vocabulary_loss",
]
