"""The public names. Importing them also registers our layers for Keras' loaders."""

from bigbird_ckpt.models.architecture import all_architectures
from bigbird_ckpt.models.bigbird.bert import BertModel
from bigbird_ckpt.models.bigbird.seq2seq import TransformerModel
from bigbird_ckpt.optimizers.adam_8bit import AdamW8bit
from bigbird_ckpt.plan import MemoryPlan, plan_memory
from bigbird_ckpt.pretrained.hub_export import save_pretrained
from bigbird_ckpt.pretrained.loading import load_weights
from bigbird_ckpt.pretrained.peft_export import save_adapter
from bigbird_ckpt.pretrained.sources import load_vocabulary
from bigbird_ckpt.recompute.layers.check import (
    RecomputeReport,
    check_recomputation,
)
from bigbird_ckpt.recompute.layers.enable import disable_recomputation, enable_recomputation
from bigbird_ckpt.recompute.layers.functions import recompute_grad
from bigbird_ckpt.recompute.layers.layer_classes import add_gradient_recomputation
from bigbird_ckpt.recompute.layers.report import recomputation_report
from bigbird_ckpt.recompute.layers.wrapper import Recompute, Tiled
from bigbird_ckpt.recompute.planning.planner import BudgetError
from bigbird_ckpt.recompute.policies.policy import RecomputedLayers, RecomputePolicy
from bigbird_ckpt.recompute.replay.context import RecomputeContext, get_recompute_context
from bigbird_ckpt.recompute.replay.dropout import RecomputingDropout, stateless_dropout
from bigbird_ckpt.recompute.runtime.gradients import RecomputeError
from bigbird_ckpt.recompute.tiling.vocabulary_loss import vocabulary_loss
from bigbird_ckpt.tasks.answering.text_model import QuestionAnswerer
from bigbird_ckpt.tasks.classification.text_model import TextClassifier
from bigbird_ckpt.tasks.embedding.text_model import TextEmbedder
from bigbird_ckpt.tasks.loading import from_pretrained
from bigbird_ckpt.tasks.pretraining.text_model import MaskedLanguageModel
from bigbird_ckpt.tasks.summarization.text_model import Summarizer
from bigbird_ckpt.tasks.tagging.text_model import TextTagger
from bigbird_ckpt.training.stepping.strategies import MultiWorkerStrategy

all_architectures()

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
