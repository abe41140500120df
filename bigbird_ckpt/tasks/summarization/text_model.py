"""The Keras model that summarizes strings."""

import keras

from bigbird_ckpt.tasks.summarization.task import SummarizationTask
from bigbird_ckpt.tasks.trainable_model import TrainableTextModel
from bigbird_ckpt.training.task import Results


@keras.saving.register_keras_serializable("bigbird_ckpt")
class Summarizer(TrainableTextModel):
    """Writes summaries. `predict` gives a list of strings, and a call gives `pred_ids`.

    Unlike the other models, it reads only the first `max_encoder_length` tokens of a document, and
    learns only the first `max_decoder_length` of a summary. It logs a warning whenever it cuts one.

    Args:
        params: The settings by their flags' names. This makes a model with random weights; to start
            from a trained one, call `from_pretrained`.
        vocabulary: What `load_vocabulary` returns.
        **kwargs: The arguments of a Keras model, such as `name`.

    Raises:
        ValueError: If a setting is out of range, or the settings do not go together.

    Example:
        This fine-tunes BART on papers and their abstracts::

            model = Summarizer.from_pretrained("facebook/bart-base", lora_rank=8)
            model.fit(papers, abstracts)
            summaries = model.predict(new_papers)
    """

    task: SummarizationTask
    task_name, input_names, target_name = "summarization", ("document",), "summary"

    def _collected(self, answers: list[Results]) -> list[str]:
        return [answer["summary"] for answer in answers]
