base: 2.2-i2v-a14b-lora.yaml

lora:
  lora_rank: null
optimizer:
  start_learning_rate: 1e-5
parallel:
  zero_stage: 3
run:
  use_recompute: true
