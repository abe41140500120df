"""Pre-training examples from plain text or from preprocessed records."""

import logging
from collections.abc import Iterable, Iterator

import tensorflow as tf

from bigbird_ckpt.config.run import DataSettings
from bigbird_ckpt.config.tasks import PretrainingSettings
from bigbird_ckpt.data.examples import Examples
from bigbird_ckpt.data.input_fn import InputFn, build_input_fn
from bigbird_ckpt.data.records import Record
from bigbird_ckpt.data.splits import Split
from bigbird_ckpt.data.store import TokenStore
from bigbird_ckpt.files.paths import PathLike
from bigbird_ckpt.tasks.pretraining.features import Features, feature_shapes
from bigbird_ckpt.tasks.pretraining.masking import MaskedDocuments, Masking
from bigbird_ckpt.tasks.pretraining.preprocessed import read_features
from bigbird_ckpt.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)
_NEARLY_ALL = 0.95  # Google's usual limit is a little short of its usual share


def document(record: Record, substitute_newline: str | None) -> str:
    """Returns a record's checked `text`."""
    if record.has("input_ids") and not record.has("text"):
        raise record.error("there is no 'text', but there are ids; give --preprocessed_data.")
    text = record.text("text")
    return text.replace("\n", substitute_newline) if substitute_newline else text


def masking_of(data: DataSettings, options: PretrainingSettings) -> Masking:
    """Picks and checks the flags that shape an example."""
    return Masking(
        data.max_encoder_length,
        options.masked_lm_prob,
        options.max_predictions_per_seq,
        options.use_nsp,
    )


def tokenize(
    split: Iterable[Record],
    vocabulary: Vocabulary,
    data: DataSettings,
    options: PretrainingSettings,
    type_vocab_size: int,
    tmp_dir: PathLike | None = None,
) -> Examples:
    """Checks every record, and returns examples whose fields are `Features`."""
    masking = masking_of(data, options)
    if options.preprocessed_data:
        sizes = masking.max_encoder_length, masking.max_predictions_per_seq
        limits = len(vocabulary), type_vocab_size
        pad = vocabulary.special("pad")
        features = (
            read_features(record, *sizes, *limits, masking.use_nsp, pad) for record in split
        )
        store = TokenStore(features, feature_shapes(*sizes), tmp_dir, [pad])
        _log.info("%s: %d examples.", split, len(store))
        return store
    tokens = longest = 0

    def documents() -> Iterator[list[list[int]]]:
        nonlocal tokens, longest
        for record in split:
            ids = vocabulary.encode(document(record, data.substitute_newline))
            if not ids:
                raise record.error("'text' has no visible character; remove the example.")
            tokens, longest = tokens + len(ids), max(longest, len(ids))
            yield [ids]

    # The store holds whole documents. Only their spans are ever padded to a shape.
    store = TokenStore(documents(), [(masking.max_encoder_length,)], tmp_dir)
    _log.info("%s: %d documents, %d tokens.", split, len(store), tokens)
    longest, most = min(longest, masking.max_encoder_length - 2), masking.max_predictions_per_seq
    if most < _NEARLY_ALL * longest * masking.masked_lm_prob:
        _log.warning(
            "max_predictions_per_seq is %d, so only %.1f%% of a long example is masked, in place "
            "of masked_lm_prob; raise it to %d.",
            *(most, 100 * most / longest, round(longest * masking.masked_lm_prob)),
        )
    return MaskedDocuments(store, vocabulary, masking)


def input_fn_builder(
    data_dir: PathLike,
    vocab_model_file: PathLike,
    masked_lm_prob: float,
    max_encoder_length: int,
    max_predictions_per_seq: int,
    preprocessed_data: bool,
    substitute_newline: str | None,
    is_training: bool,
    tmp_dir: PathLike | None = None,
) -> InputFn:
    """Reads `train.*` or `test.*` at once, and returns a function that batches it.

    The function takes `{"batch_size": B}`, and optionally a `seed`. Its dataset holds dictionaries
    of the `Features`: `masked_lm_weights` is float32 and the rest int32. Training data is shuffled,
    endless and masked anew in each epoch. Test data comes once, in order, always masked alike.

    The ids are kept in a temporary file, in `tmp_dir` if one is given.
    """
    split = Split(data_dir, "train" if is_training else "test", {"text": ["text"]}, True)
    data = DataSettings(
        max_encoder_length=max_encoder_length, substitute_newline=substitute_newline
    )
    options = PretrainingSettings(
        masked_lm_prob=masked_lm_prob,
        max_predictions_per_seq=max_predictions_per_seq,
        preprocessed_data=preprocessed_data,
    )
    batches = build_input_fn(
        lambda vocabulary, folder: tokenize(split, vocabulary, data, options, tf.int32.max, folder),
        vocab_model_file,
        is_training,
        tmp_dir,
    )
    return lambda params: batches(params).map(_by_name)


@tf.autograph.experimental.do_not_convert
def _by_name(*fields: tf.Tensor) -> dict[str, tf.Tensor]:
    features = Features(*fields)
    weights = tf.cast(features.masked_lm_weights, tf.float32)
    return features._replace(masked_lm_weights=weights)._asdict()
