"""Pre-training as a task for the trainer."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from bigbird_ckpt.config.fields import Params
from bigbird_ckpt.config.settings import Settings
from bigbird_ckpt.config.tasks import PretrainingSettings
from bigbird_ckpt.data.examples import Examples, Shape
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.tasks.pretraining import inputs
from bigbird_ckpt.tasks.pretraining.features import Features, feature_shapes
from bigbird_ckpt.tasks.pretraining.heads import weighted_mean
from bigbird_ckpt.tasks.pretraining.model import PretrainingModel
from bigbird_ckpt.text.vocabulary import Vocabulary
from bigbird_ckpt.training.task import Batch, Evaluation, Records, Results, Task


class PretrainingTask(Task):
    """Learns masked words and, with `use_nsp`, next sentences. Reports each loss and accuracy."""

    options: PretrainingSettings
    name = "pretraining"
    config_file = "pretrain.config"
    plain_text, answers_documents = True, False
    token_fields = (0, 1)
    serving_inputs = ("input_ids", "segment_ids", "masked_lm_positions")

    def __init__(self, settings: Settings | Params) -> None:
        """Unless it is settled, the limit on predictions leaves room for `masked_lm_prob`."""
        super().__init__(settings)
        settings, options = self.settings, self.options
        is_settled = "max_predictions_per_seq" in settings.given | settings.derived
        needed = round(options.masked_lm_prob * (settings.data.max_encoder_length - 2))
        usual = PretrainingSettings.max_predictions_per_seq
        if not is_settled and needed > options.max_predictions_per_seq == usual:
            super().__init__(settings.with_derived(max_predictions_per_seq=needed))

    def check(self) -> None:
        inputs.masking_of(self.settings.data, self.options)
        if self.options.use_nsp and self.settings.model.type_vocab_size < 2:
            raise ValueError("use_nsp has two segments; give a --type_vocab_size of at least 2.")

    def document(self, record: Record) -> str:
        if self.options.preprocessed_data and (record.has("input_ids") or not record.has("text")):
            return repr(record.value("input_ids"))
        return inputs.document(record, None)

    def texts(self, records: Records) -> Iterator[str]:
        if self.options.preprocessed_data:
            raise ValueError(
                "Preprocessed data has no text to learn a vocabulary from; give the "
                "--vocab_model_file that made its ids."
            )
        return (
            inputs.document(record, self.settings.data.substitute_newline) for record in records
        )

    def tokenize(self, records: Records, vocabulary: Vocabulary) -> Examples:
        data, types = self.settings.data, self.settings.model.type_vocab_size
        return inputs.tokenize(records, vocabulary, data, self.options, types)

    def field_shapes(self) -> Sequence[Shape]:
        most = inputs.masking_of(self.settings.data, self.options).max_predictions_per_seq
        return feature_shapes(self.settings.data.max_encoder_length, most)

    def make_model(self) -> PretrainingModel:
        return PretrainingModel(self.settings.params)

    def loss(self, model: PretrainingModel, batch: Batch, training: bool = True) -> tf.Tensor:
        given = Features(*batch)
        hidden, pooled = model(*batch[:3], training=training)
        losses = model.masked_lm.losses_at(hidden, given.masked_lm_ids)
        words = weighted_mean(losses, given.masked_lm_weights)
        if model.next_sentence is None:
            return tf.stack([words, tf.zeros_like(words)])
        return tf.stack([words, model.next_sentence(pooled, given.next_sentence_labels)[0]])

    def counts(self, batch: Batch) -> tuple[int, int]:
        return int(np.count_nonzero(Features(*batch).masked_lm_weights)), len(batch[0])

    def score(self, model: PretrainingModel, batch: Batch) -> dict[str, tf.Tensor]:
        given, head = Features(*batch), model.masked_lm
        hidden, pooled = model(*batch[:3], training=False)
        weights = tf.cast(given.masked_lm_weights, tf.float32)
        right = tf.cast(tf.equal(head.best_ids(hidden), given.masked_lm_ids), tf.float32)
        losses = head.losses_at(hidden, given.masked_lm_ids)
        scores = {
            "predictions": tf.reduce_sum(weights, 1),
            "masked_lm_loss": tf.reduce_sum(weights * losses, 1),
            "masked_lm_accuracy": tf.reduce_sum(weights * right, 1),
        }
        if model.next_sentence is not None:
            log_probs, labels = model.next_sentence(pooled)[1], given.next_sentence_labels
            scores["next_sentence_loss"] = -tf.gather(log_probs, labels, batch_dims=1)
            scores["next_sentence_accuracy"] = tf.equal(tf.argmax(log_probs, -1, tf.int32), labels)
        return scores

    def results(self, evaluation: Evaluation) -> Results:
        means = super().results(evaluation)
        predictions = means.pop("predictions")
        if not predictions:
            raise ValueError(f"{evaluation.records} has no position to predict; mask some.")
        means["masked_lm_loss"] /= predictions
        means["masked_lm_accuracy"] /= predictions
        return {"loss": means["masked_lm_loss"] + means.get("next_sentence_loss", 0), **means}

    def serve(self, model: PretrainingModel, *inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        input_ids, segment_ids, positions = inputs
        sequence, pooled = model.bert(input_ids, segment_ids, training=False)
        log_probs = model.masked_lm(sequence, masked_lm_positions=positions)[1]
        outputs = {
            "log_probs": log_probs,
            "pred_ids": tf.argmax(log_probs, -1, tf.int32),
            "sequence_output": tf.cast(sequence, tf.float32),
        }
        if model.next_sentence is not None:
            outputs["next_sentence_log_probs"] = model.next_sentence(pooled)[1]
        return outputs
