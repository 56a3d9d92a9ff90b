base: 2.1-flf2v-14b-720p-lora.yaml

lora:
  lora_rank: null
optimizer:
  start_learning_rate: 1e-5
parallel:
  zero_stage: 3
run:
  use_recompute: true
