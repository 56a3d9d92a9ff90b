base: 5b-i2v-lora.yaml

tuning:
  training_type: sft
parallel:
  zero_stage: 2
