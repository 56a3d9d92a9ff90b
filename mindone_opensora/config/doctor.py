"""The config of `doctor`."""

from mindone_opensora.config.schema import CommandConfig, ParallelConfig


class DoctorConfig(CommandConfig):
    unused = ("dynamic_shapes", "sequence_parallel_shards")

    parallel: ParallelConfig = ParallelConfig()
