# Trains all of the branch, and leaves the main blocks as they are.
base: 2.1-vace-1.3b-lora.yaml

lora:
  lora_rank: null
optimizer:
  start_learning_rate: 5e-5
parallel:
  zero_stage: 2
