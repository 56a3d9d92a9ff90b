"""Tells which job some arguments are meant for, for a command that takes those of several."""

from collections.abc import Sequence

from mindone_opensora.cli.flags import Parser
from mindone_opensora.cli.legacy.files import is_python, read_any_layers
from mindone_opensora.cli.legacy.translate import known_options, loosely_flat
from mindone_opensora.config.aliases import option_named
from mindone_opensora.config.load import options_of, read_layers, resolve_training
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.tools import DoctorConfig, ReconstructConfig


def is_for_reconstruction(arguments: Sequence[str]) -> bool:
    """Whether there is no config, and the flags name a VAE or LPIPS and nothing that `reconstruct` lacks."""
    names = {flag.lstrip("-").partition("=")[0] for flag in arguments if flag.startswith("-")}
    return bool(names & {"vae_checkpoint", "eval_lpips"}) and names <= known_options(ReconstructConfig).keys()


def is_for_sampling(arguments: Sequence[str]) -> bool:
    """Whether the config or a flag sets an option that only `sample` has."""
    parser = Parser("download", add_help=False)
    parser.add_argument("-c", "--config")
    given, flags = parser.parse_known_args(arguments)
    layers = read_layers(given.config)
    if layers and is_python(layers[0]):
        return layers[0].settings.keys().isdisjoint(("dataset", "bucket_config", "lr"))
    names = {*loosely_flat(layers, SampleConfig), *(flag[2:].partition("=")[0] for flag in flags if flag[:2] == "--")}
    sampling, training = known_options(SampleConfig).keys(), known_options(TrainConfig).keys()
    # A few options of the old port's training files are now those of `sample` alone, so the larger share decides.
    return len(names & (sampling - training)) > len(names & (training - sampling))


def split_training_config(arguments: Sequence[str]) -> tuple[TrainConfig | None, Sequence[str]]:
    """For `prepare`: the config of -c if it is one for training, and the arguments that are left."""
    parser = Parser("prepare", add_help=False)
    parser.add_argument("-c", "--config")
    given, others = parser.parse_known_args(arguments)
    layers = read_layers(given.config)
    names = {*loosely_flat(layers, PrepareConfig), *loosely_flat(layers, TrainConfig)}
    own, training = options_of(PrepareConfig).keys(), {*known_options(TrainConfig), "family"}
    # A mistyped or misplaced option should be reported for the kind of config that the rest of the file is.
    if not (layers and is_python(layers[0])) and len(names & (training - own)) <= len(names & (own - training)):
        return None, arguments
    layers = read_any_layers(given.config, TrainConfig)
    return resolve_training(layers), others


def names_a_training_job(arguments: Sequence[str]) -> bool:
    """Whether the config sets anything that `doctor` by itself has no option for."""
    parser = Parser("doctor", add_help=False)
    parser.add_argument("-c", "--config")
    layers, own = read_layers(parser.parse_known_args(arguments)[0].config), options_of(DoctorConfig)
    names = {option_named(name, own) for name in loosely_flat(layers, DoctorConfig)}
    return bool(names - {*own, *DoctorConfig.model_fields})
