#!/usr/bin/env bash
# Trains and evaluates a summarizer of Pegasus-large's shape at 3072 + 256 tokens, 16 documents
# to an update.
# Usage: summarization_large.sh --data_dir=DIR --output_dir=DIR [flags, which overrule the presets]
set -euo pipefail
export TF_XLA_FLAGS=${TF_XLA_FLAGS:---tf_xla_auto_jit=2}
presets='
  --scope=pegasus
  --hidden_size=1024
  --num_hidden_layers=16
  --num_attention_heads=16
  --intermediate_size=4096
  --hidden_act=relu
  --norm_type=prenorm
  --nouse_bias
  --rescale_embedding
  --substitute_newline=<n>
  --max_encoder_length=3072
  --max_decoder_length=256
  --block_size=64
  --use_gradient_checkpointing
  --num_train_steps=100000
  --num_warmup_steps=10000
  --train_batch_size=1
  --gradient_accumulation_steps=16
  --eval_batch_size=1
  --max_eval_steps=0
  --do_eval
'
exec "${PYTHON:-python3}" -m bigbird_ckpt.summarization.run_summarization --presets="$presets" "$@"
