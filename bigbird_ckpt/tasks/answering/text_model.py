"""The Keras model that finds answers in strings."""

from collections.abc import Sequence

import keras

from bigbird_ckpt.tasks.answering.task import AnsweringTask
from bigbird_ckpt.tasks.trainable_model import TrainableTextModel
from bigbird_ckpt.training.task import Records


@keras.saving.register_keras_serializable("bigbird_ckpt")
class QuestionAnswerer(TrainableTextModel):
    """Finds answers. Each input is `(question, context)`, and each target as in a file's `answers`.

    `predict` gives a dictionary for each, with the `answer`, its `start` and `end`, and a `score`.
    A long context is read in overlapping windows, each with the question.

    Args:
        params: The settings by their flags' names. This makes a model with random weights; to start
            from a trained one, call `from_pretrained`.
        vocabulary: What `load_vocabulary` returns.
        **kwargs: The arguments of a Keras model, such as `name`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together.

    Example:
        This asks a model that has been trained to answer::

            model = QuestionAnswerer.from_pretrained("runs/answers")
            [answer] = model.predict([("Who signed it?", contract)])
    """

    task: AnsweringTask
    task_name, input_names, target_name = "answering", ("question", "context"), "answers"

    @property
    def _asked_names(self) -> Sequence[str]:
        return self.input_names

    def _learn_labels(self, train: Records, others: list[Records]) -> None:
        self._update_settings(**self.task.settings_from_data(train, others))
