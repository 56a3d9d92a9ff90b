# What every full-size distillation of Wan shares. `distill --ckpt_path` takes the config of its teacher's size.
base: ../distillation/base.yaml
family: wan

runtime:
  max_device_memory: 55GB  # of a 64 GB card; communication buffers are allocated outside this pool
