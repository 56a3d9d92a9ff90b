base: 1.5-i2v-lora.yaml

tuning:
  training_type: sft
parallel:
  zero_stage: 3
