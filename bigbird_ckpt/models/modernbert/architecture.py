"""ModernBERT's entry in the registry of architectures."""

from bigbird_ckpt.models.architecture import Architecture
from bigbird_ckpt.models.modernbert.backbone import ModernBert
from bigbird_ckpt.models.modernbert.family import ModernBertFamily

ARCHITECTURE = Architecture(ModernBert, families=[ModernBertFamily()])
