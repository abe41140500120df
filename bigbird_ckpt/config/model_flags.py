"""The flags that describe a model, and how it writes summaries."""

from bigbird_ckpt.config.flag import Flag

# fmt: off
SEARCH = (
    Flag("beam_size", 5, "Sequences that the search keeps. 1 is greedy search.", low=1),
    Flag("alpha", 0.8, "Length penalty of beam search; more favours longer summaries."),
    Flag("search_rules", "upstream", "Whose beam search to follow.",
         choices=("upstream", "huggingface")),
    Flag("early_stopping", "false", "When beam search under huggingface rules stops, as there.",
         choices=("false", "true", "never")),
    Flag("min_decoder_length", 0, "Fewest ids in a summary that is written, with its end.", low=0),
    Flag("no_repeat_ngram_size", 0, "Write no run of this many ids twice. 0 allows any.", low=0),
    Flag("repetition_penalty", 1.0, "Above 1, ids that were written become less likely.", low=0),
    Flag("forced_first_id", None, "The id with which every summary begins.", int, low=0),
    Flag("forced_last_id", None, "The id that closes a summary of full length.", int, low=0),
)
SUMMARIZATION = (
    Flag("max_decoder_length", 128, "Tokens kept of each summary, and most written.", low=1),
    Flag("summary_column", "summary", "The column or field that holds each summary."),
    Flag("num_decoder_layers", None, "Unset, num_hidden_layers.", int, low=1),
    Flag("separate_decoder_positions", False, "Give the decoder a position table of its own."),
    Flag("use_logits_bias", False, "Add a fixed bias to the logits, as BigBirdPegasus does."),
    Flag("start_id", None, "The decoder's first input. Unset, the vocabulary's.", int, low=0),
    Flag("couple_encoder_decoder", False, "Let the decoder share the encoder's weights."),
    Flag("text_rules", "upstream",
         "huggingface reads texts as they are, and adds the tokenizer's special ids around them.",
         choices=("upstream", "huggingface")),
    *SEARCH,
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
    Flag("activation_dropout_prob", 0.0, "Dropout inside the feed-forwards.", low=0, high=1),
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
    Flag("type_vocab_size", 2, "Number of token types. With 0 they are ignored.", low=0),
    Flag("positions_skip_padding", False, "Count only real tokens as positions, as RoBERTa does."),
    Flag("use_bias", True, "Give the attention projections biases."),
    Flag("rescale_embedding", False, "Multiply word embeddings by sqrt(hidden_size)."),
    Flag("scope", "bert", "First part of every weight's name."),
)
# fmt: on
