"""Finds LPIPS's two sets of weights: ImageNet's VGG-16, and the linear layers that were fitted on it."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.autoencoders import LpipsConfig
from mindone_opensora.weights.containers import STANDARD_NAMES, WEIGHT_SUFFIXES, read_container
from mindone_opensora.weights.hubs import is_hub_name, locate
from mindone_opensora.weights.pipeline import small_file
from mindone_opensora.weights.store import Tensors, Weights, as_weights

_LINEAR_FILE = "vgg.pth"
_GET_VGG = (
    "--vgg_checkpoint also takes a copy of timm/vgg16.tv_in1k's model.safetensors, or of torchvision's "
    "vgg16-397923af.pth. perceptual_loss_weight 0 and eval_lpips False do without."
)
_GET_LINEAR = "Run `pip install --no-deps lpips`, or pass that package's weights/v0.1/vgg.pth as --lpips_linear_path."


def _names_a_repository(source: str) -> bool:
    return is_hub_name(source) and not source.endswith(WEIGHT_SUFFIXES)


def _vgg_file(source: str) -> Path:
    try:
        # The weights alone will do, and a cache that timm has filled holds no config.
        path = (_names_a_repository(source) and small_file(source, "model.safetensors")) or locate(source)
    except UserError as error:
        raise UserError(f"LPIPS needs VGG-16's weights. {error}", _GET_VGG) from error
    if not path.is_dir():
        return path
    for file in (*(path / name for name in STANDARD_NAMES), *sorted(path.glob("vgg16*.pth"))):
        if file.exists():
            return file
    raise UserError(f"vgg_checkpoint {source} holds neither model.safetensors nor vgg16*.pth.", _GET_VGG)


def _linear_file(given: str | None, vgg_folder: Path) -> Path:
    if given:
        places = [Path(given), Path(given, _LINEAR_FILE)]
    else:
        package = find_spec("lpips")  # not imported, as that needs PyTorch
        folders = (package and package.submodule_search_locations) or ()
        places = [vgg_folder / _LINEAR_FILE, *(Path(folder, "weights/v0.1", _LINEAR_FILE) for folder in folders)]
    for place in places:
        if place.is_file():
            return place
    raise UserError(f"LPIPS's linear layers are not in {given or f'{vgg_folder} or the lpips package'}.", _GET_LINEAR)


def _take(file: Path, stored_as: dict[str, str], what: str, remedy: str) -> Tensors:
    tensors = read_container(file).tensors
    if missing := [name for name in stored_as.values() if name not in tensors]:
        raise UserError(f"{file} does not hold {what}: it lacks {missing[0]}.", remedy)
    return {name: tensors[stored] for name, stored in stored_as.items()}


def open_lpips(config: LpipsConfig, names: Collection[str]) -> Weights:
    """The tensors of these names, from both files."""
    linear = {name: name for name in names if name.startswith("lin")}
    features = {name: "features." + name.split(".", 2)[2] for name in names if name not in linear}
    vgg_file = _vgg_file(config.vgg_checkpoint)
    linear_file = _linear_file(config.lpips_linear_path, vgg_file.parent)
    tensors = _take(vgg_file, features, "VGG-16", _GET_VGG)
    tensors |= _take(linear_file, linear, "LPIPS's linear layers", _GET_LINEAR)
    return as_weights(f"{vgg_file} and {linear_file}", tensors)
