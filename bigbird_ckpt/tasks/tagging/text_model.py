"""The Keras model that marks entities in strings."""

import keras

from bigbird_ckpt.tasks.tagging.task import TaggingTask
from bigbird_ckpt.tasks.trainable_model import TrainableTextModel
from bigbird_ckpt.training.task import Results


@keras.saving.register_keras_serializable("bigbird_ckpt")
class TextTagger(TrainableTextModel):
    """Marks entities in texts with spans as targets, or in lists of tokens with lists of tags.

    A model with no trained head needs `tag_names`. `predict` gives a list of spans for each text.
    A span is a dictionary with its `start`, `end`, `label`, `text` and `score`. A long text is read
    in overlapping windows.

    Args:
        params: The settings by their flags' names. This makes a model with random weights; to start
            from a trained one, call `from_pretrained`.
        vocabulary: What `load_vocabulary` returns.
        **kwargs: The arguments of a Keras model, such as `name`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together.

    Example:
        This learns to mark the names of people::

            model = TextTagger.from_pretrained(
                "FacebookAI/roberta-base", tag_names=["O", "B-PER", "I-PER"]
            )
            model.fit(["Ada wrote it."], [[(0, 3, "PER")]])
            [spans] = model.predict(["Grace ran it."])
    """

    task: TaggingTask
    task_name, target_name = "tagging", "tags"

    def _collected(self, answers: list[Results]) -> list[list[Results]]:
        return [answer["spans"] for answer in answers]
