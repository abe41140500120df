#!/usr/bin/env bash
# Trains and evaluates a BigBird-large classifier at 4096 tokens, 32 documents to an update.
# Usage: classifier_large.sh --data_dir=DIR --output_dir=DIR [flags, which overrule the presets]
set -euo pipefail
export TF_XLA_FLAGS=${TF_XLA_FLAGS:---tf_xla_auto_jit=2}
presets='
  --hidden_size=1024
  --num_hidden_layers=24
  --num_attention_heads=16
  --intermediate_size=4096
  --max_encoder_length=4096
  --cut_documents
  --block_size=64
  --use_gradient_checkpointing
  --train_batch_size=1
  --gradient_accumulation_steps=32
  --eval_batch_size=1
  --do_eval
'
exec "${PYTHON:-python3}" -m bigbird_ckpt.classifier.run_classifier --presets="$presets" "$@"
