base: 5b-lora.yaml

tuning:
  training_type: sft
parallel:
  zero_stage: 2
