"""BigBird's entry in the registry of architectures."""

from bigbird_ckpt.models.architecture import Architecture
from bigbird_ckpt.models.bigbird.bert import BertModel
from bigbird_ckpt.models.bigbird.families.bart import Bart
from bigbird_ckpt.models.bigbird.families.bert import Bert
from bigbird_ckpt.models.bigbird.families.big_bird import BigBird
from bigbird_ckpt.models.bigbird.families.bigbird_pegasus import BigBirdPegasus
from bigbird_ckpt.models.bigbird.families.distilbert import DistilBert
from bigbird_ckpt.models.bigbird.families.roberta import Roberta
from bigbird_ckpt.models.bigbird.families.xlm_roberta import XlmRoberta
from bigbird_ckpt.models.bigbird.seq2seq import TransformerModel

ARCHITECTURE = Architecture(
    BertModel,
    TransformerModel,
    (DistilBert(), Roberta(), XlmRoberta(), Bert(), BigBird(), Bart(), BigBirdPegasus()),
)
