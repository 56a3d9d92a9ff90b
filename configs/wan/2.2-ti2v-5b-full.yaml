base: 2.2-ti2v-5b-lora.yaml

lora:
  lora_rank: null
optimizer:
  start_learning_rate: 1e-5
parallel:
  zero_stage: 2
