"""The flags that describe a model, and how it writes summaries."""

from bigbird_ckpt.config.flag import Flag

# fmt: off
SUMMARIZATION = (
    Flag("max_decoder_length", 128, "Tokens kept of each summary, and most written.", low=1),
    Flag("summary_column", "summary", "The column or field that holds each summary."),
    Flag("num_decoder_layers", None, "Unset, num_hidden_layers.", int, low=1),
    Flag("separate_decoder_positions", False, "Give the decoder a position table of its own."),
    Flag("use_logits_bias", False, "Add a fixed bias to the logits, as BigBirdPegasus does."),
    Flag("start_id", None, "The decoder's first input. Unset, the vocabulary's.", int, low=0),
    Flag("couple_encoder_decoder", False, "Let the decoder share the encoder's weights."),
    Flag("beam_size", 5, "Sequences that the search keeps. 1 is greedy search.", low=1),
    Flag("alpha", 0.8, "Length penalty of beam search; more favours longer summaries.", low=0),
    Flag("label_smoothing", 0.1, "Weight moved from the right id to the rest.", low=0, high=1),
)
ATTENTION = (
    Flag("attention_type", "block_sparse", "Short inputs always use original_full.",
         choices=("original_full", "simulated_sparse", "block_sparse")),
    Flag("attention_rules", "upstream", "Whose random blocks and rules for lengths to follow.",
         choices=("upstream", "huggingface")),
    Flag("pattern_length", "document",
         "Under huggingface rules, what the sparse pattern follows: each document's own length, "
         "or the padded input's.", choices=("document", "input")),
    Flag("block_size", 16, "Tokens in a block of sparse attention.", low=1),
    Flag("num_rand_blocks", 3, "Random blocks that each query block sees.", low=0),
)
DROPOUT = (
    Flag("hidden_dropout_prob", 0.1, "Dropout of hidden states.", low=0, high=1),
    Flag("attention_probs_dropout_prob", 0.1, "Dropout of full attention.", low=0, high=1),
    Flag("norm_before_dropout", False, "Normalize the embeddings first, as BERT does."),
    Flag("initializer_range", 0.02, "Standard deviation of new weights.", low=0),
)
ARCHITECTURE = (
    Flag("hidden_size", 768, "Width of the hidden states.", low=1),
    Flag("num_hidden_layers", 12, "Number of layers.", low=1),
    Flag("num_attention_heads", 12, "Number of heads; must divide hidden_size.", low=1),
    Flag("intermediate_size", 3072, "Width of the feed-forward layers.", low=1),
    Flag("hidden_act", "gelu", "gelu (its tanh form), gelu_erf, relu, tanh or linear."),
    Flag("pooling", "first", "The pooler reads the first token, or the mean of the real ones.",
         choices=("first", "mean")),
    Flag("pooler_act", "tanh", "The pooler's activation."),
    Flag("layer_norm_epsilon", 1e-12, "Added to the variance in layer norms.", low=0),
    Flag("norm_type", "postnorm", "Place of the layer norms.", choices=("prenorm", "postnorm")),
    Flag("max_position_embeddings", 4096, "Rows of the position table.", low=1),
    Flag("type_vocab_size", 2, "Number of token types.", low=1),
    Flag("use_bias", True, "Give the attention projections biases."),
    Flag("rescale_embedding", False, "Multiply word embeddings by sqrt(hidden_size)."),
    Flag("scope", "bert", "First part of every weight's name."),
)
# fmt: on
