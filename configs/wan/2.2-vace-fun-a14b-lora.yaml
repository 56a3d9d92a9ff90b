# Trains the high-noise expert. Pass --expert both for a LoRA on each, or --expert low for the other alone.
base: 2.1-vace-14b-lora.yaml

model:
  model_path: alibaba-pai/Wan2.2-VACE-Fun-A14B
  expert: high
