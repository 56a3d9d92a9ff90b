base: 1.5-t2v-lora.yaml

tuning:
  training_type: sft
parallel:
  zero_stage: 3
