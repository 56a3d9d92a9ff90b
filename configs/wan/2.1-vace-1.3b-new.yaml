# Starts a branch on the plain model.
base: 2.1-vace-1.3b-full.yaml

model:
  model_path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
branch:
  new_branch_layers: [0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28]
