base: 2.1-vace-14b-lora.yaml

lora:
  lora_rank: null
optimizer:
  start_learning_rate: 5e-5
