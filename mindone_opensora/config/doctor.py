"""The config of `doctor`."""

from mindone_opensora.config.schema import CommandConfig, ParallelConfig


class DoctorConfig(CommandConfig):
    parallel: ParallelConfig = ParallelConfig()
