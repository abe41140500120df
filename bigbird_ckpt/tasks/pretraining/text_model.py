"""The Keras model that pre-trains on strings."""

import keras

from bigbird_ckpt.tasks.pretraining.task import PretrainingTask
from bigbird_ckpt.tasks.trainable_model import TrainableTextModel


@keras.saving.register_keras_serializable("bigbird_ckpt")
class MaskedLanguageModel(TrainableTextModel):
    """Goes on with pre-training on documents that have no targets. It does not `predict`.

    Args:
        params: The settings by their flags' names. This makes a model with random weights; to start
            from a trained one, call `from_pretrained`.
        vocabulary: What `load_vocabulary` returns.
        **kwargs: The arguments of a Keras model, such as `name`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together.

    Example:
        This adapts RoBERTa to your documents, so that a classifier can start from it::

            model = MaskedLanguageModel.from_pretrained("FacebookAI/roberta-base")
            model.fit(documents, epochs=3)
            model.save_pretrained("adapted")
    """

    task: PretrainingTask
    task_name = "pretraining"
