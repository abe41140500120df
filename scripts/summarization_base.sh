#!/usr/bin/env bash
# Trains and evaluates a summarizer of RoBERTa-base's shape, whose decoder shares the encoder's
# weights, at 3072 + 256 tokens and 16 documents to an update.
# Usage: summarization_base.sh --data_dir=DIR --output_dir=DIR [flags, which overrule the presets]
set -euo pipefail
export TF_XLA_FLAGS=${TF_XLA_FLAGS:---tf_xla_auto_jit=2}
presets='
  --hidden_size=768
  --num_hidden_layers=12
  --num_attention_heads=12
  --intermediate_size=3072
  --couple_encoder_decoder
  --max_encoder_length=3072
  --max_decoder_length=256
  --block_size=64
  --use_gradient_checkpointing
  --optimizer=AdamWeightDecay
  --learning_rate=0.1
  --num_train_steps=100000
  --num_warmup_steps=10000
  --train_batch_size=2
  --gradient_accumulation_steps=8
  --eval_batch_size=2
  --max_eval_steps=0
  --do_eval
'
exec "${PYTHON:-python3}" -m bigbird_ckpt.summarization.run_summarization --presets="$presets" "$@"
