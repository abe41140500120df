#!/usr/bin/env bash
# Trains and evaluates a BigBird-base classifier at 4096 tokens, 32 documents to an update.
# Usage: classifier_base.sh --data_dir=DIR --output_dir=DIR [flags, which overrule the presets]
set -euo pipefail
export TF_XLA_FLAGS=${TF_XLA_FLAGS:---tf_xla_auto_jit=2}
presets='
  --hidden_size=768
  --num_hidden_layers=12
  --num_attention_heads=12
  --intermediate_size=3072
  --max_encoder_length=4096
  --cut_documents
  --block_size=64
  --use_gradient_checkpointing
  --train_batch_size=2
  --gradient_accumulation_steps=16
  --eval_batch_size=2
  --do_eval
'
exec "${PYTHON:-python3}" -m bigbird_ckpt.classifier.run_classifier --presets="$presets" "$@"
