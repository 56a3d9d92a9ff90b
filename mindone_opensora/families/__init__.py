"""One folder for each model family. Other packages reach them through `base.registry` alone."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mindone_opensora.config.benchmarks import Benchmark
    from mindone_opensora.config.schema import TrainConfig
    from mindone_opensora.data.costs import CostModel
    from mindone_opensora.weights.formats import Format

BUILT_IN = {
    "opensora-v1-2": f"{__name__}.opensora:V1_2",
    "opensora-v1-1": f"{__name__}.opensora:V1_1",
    "cogvideox": f"{__name__}.cogvideox:FAMILY",
    "wan": f"{__name__}.wan:FAMILY",
    "opensora-vae": f"{__name__}.opensora:VAE",
    "causalvae": f"{__name__}.causal_vae:FAMILY",
}
DEFAULTS = {
    "family": "opensora-v1-2",
    "weights": "hpcai-tech/OpenSora-STDiT-v3",
    "vae": "hpcai-tech/OpenSora-VAE-v1.2",
    "vae_class": "VideoAutoencoderPipeline",
}


class Family(NamedTuple):
    options: "type[TrainConfig]"
    formats: "Sequence[Format]"
    cost: "CostModel"
    opener: str  # module:function, which makes its `DiffusionModel`, or the objective of its VAE
    benchmarks: "Mapping[str, Benchmark]" = MappingProxyType({})  # further workloads of `bench`, by name
