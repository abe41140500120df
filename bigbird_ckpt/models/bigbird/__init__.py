"""BigBird's encoder and encoder-decoder, which also run BERT, RoBERTa and BART."""
