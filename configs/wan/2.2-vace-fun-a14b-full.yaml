base: 2.2-vace-fun-a14b-lora.yaml

lora:
  lora_rank: null
optimizer:
  start_learning_rate: 2e-5
