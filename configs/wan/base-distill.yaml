# What every full-size distillation of Wan shares. `distill --ckpt_path` takes the config of its teacher's size.
base: ../distillation/base.yaml
family: wan
