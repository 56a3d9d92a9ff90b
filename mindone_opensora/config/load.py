"""Merges base files, the config file and flags, in rising precedence, and validates the result."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import ValidationError, create_model
from pydantic.fields import FieldInfo

from mindone_opensora.base.addresses import check_address, is_address
from mindone_opensora.base.errors import UserError, suggest
from mindone_opensora.base.registry import DEFAULTS, FAMILIES, OBJECTIVES, Registry
from mindone_opensora.config.aliases import SIDES, STEP_REUSE, option_hint, option_named
from mindone_opensora.config.dataset_files import read_datasets
from mindone_opensora.config.datasets import PLACES, under_our_names
from mindone_opensora.config.python_file import read_python_config
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section, Trait, spelt_as
from mindone_opensora.config.yaml_file import read_yaml

# In a checkout, a link to `configs/`; in a wheel, a copy.
_SHIPPED = Path(__file__).with_name("shipped")
Config = TypeVar("Config", bound=Section)
COMMAND_LINE = "The command line"
_MAY_BE_REMOTE = (*PLACES, "val_csv_path", "val_video_folder", "cache_folder")
_LOCAL = ("output_path", "resume", "dataset_config", "data_root", "text_embed_folder", "vae_latent_folder")


def shipped_configs() -> dict[str, Path]:
    paths = sorted(_SHIPPED.resolve().glob("*/*.yaml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def find_config(name: str | Path, folder: Path = Path()) -> Path:
    """A file wins over a name. Only a name without a file's suffix is looked up, so a mistyped path stays an error."""
    path = folder / Path(name).expanduser()
    if path.is_file() or path.suffix.lower() in (".yaml", ".yml", ".py", ".json"):
        return path
    shipped = shipped_configs()
    if str(name) in shipped:
        return shipped[str(name)]
    if path.exists() and not path.is_dir():  # a pipe, as from <(...)
        return path
    families = sorted({each.partition("/")[0] for each in shipped})
    same_family = [each for each in shipped if each.partition("/")[0] == str(name).partition("/")[0]]
    choices = f"The package has {', '.join(same_family or (f'{family}/...' for family in families))}."
    raise UserError(
        f"The config {name} is neither a file nor a name.", f"{suggest(str(name), shipped)} {choices}".strip()
    )


class Layer(NamedTuple):
    """Options may stand in their section, or by themselves at the top as flags do."""

    origin: str
    settings: Mapping[str, Any]


class Option(NamedTuple):
    section: str | None
    field: FieldInfo


def options_of(schema: type[Section]) -> dict[str, Option]:
    options = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.default, Section):
            options.update({key: Option(name, inner) for key, inner in type(field.default).model_fields.items()})
        else:
            options[name] = Option(None, field)
    return options


def options_with(schema: type[Section], trait: Trait) -> set[str]:
    """Return the names of a config's options that have the trait."""
    names = set()
    for name, (section, _) in options_of(schema).items():
        owner = type(schema.model_fields[section].default) if section else schema
        if trait in owner.traits_of(name):
            names.add(name)
    return names


def read_layers(path: str | Path | None, children: tuple[Path, ...] = ()) -> list[Layer]:
    """A file and the chain of files that its `base` names, most basic first."""
    if path is None:
        return []
    path = find_config(path, children[-1].parent if children else Path())
    if path.resolve() in map(Path.resolve, children):
        raise UserError(f"{path} is its own base.", "Remove `base` from one of the files.")
    if path.suffix.lower() == ".py":
        return [Layer(str(path), read_python_config(path))]
    settings = read_yaml(path)
    base = settings.pop("base", None)
    earlier = [] if base is None else read_layers(str(base), (*children, path))
    return [*earlier, Layer(str(path), settings)]


def _chosen(option: str, default: str, registry: Registry, layers: list[Layer]) -> str:
    named = [layer for layer in layers if option in layer.settings]
    name = spelt_as(str(named[-1].settings[option]) if named else default, registry.names())
    if name not in registry.names():
        raise UserError(
            f"{named[-1].origin}: the {option} '{name}' is unknown.", f"Use {' or '.join(registry.names())}."
        )
    return name


@cache
def _with_section(schema: type[TrainConfig], name: str, section: type[Section]) -> type[TrainConfig]:
    fields: dict[str, Any] = {name: (section, section())}
    return create_model(schema.__name__, __base__=schema, **fields)


def train_schema(layers: list[Layer]) -> type[TrainConfig]:
    """Return the options of the family that the layers name, with those of their objective."""
    schema = FAMILIES[_chosen("family", DEFAULTS["family"], FAMILIES, layers)].options
    objective = _chosen("objective", schema.model_fields["objective"].default, OBJECTIVES, layers)
    section = OBJECTIVES[objective].options
    return _with_section(schema, objective, section) if section else schema


def takes_sides(options: dict[str, Option]) -> bool:
    return "image_size" in options and options.keys().isdisjoint(SIDES)


def _with_image_size(settings: Mapping[str, Any], origin: str, options: dict[str, Option]) -> Mapping[str, Any]:
    sides = [settings.get(side) for side in SIDES]
    if settings.keys().isdisjoint(SIDES) or not takes_sides(options):
        return settings
    if None in sides:
        raise UserError(f"{origin} has only one of height and width.", "Give both, or image_size HEIGHT WIDTH.")
    if "image_size" in settings:
        raise UserError(f"{origin} gives the size twice, as image_size and as height and width.", "Keep one.")
    return {name: value for name, value in settings.items() if name not in SIDES} | {"image_size": sides}


def _is_empty(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else [value]
    return all(part in (None, []) for part in parts)


def flatten(layer: Layer, options: dict[str, Option]) -> dict[str, Any]:
    sections = {option.section for option in options.values() if option.section}
    flat: dict[str, Any] = {}
    for key, value in _with_image_size(layer.settings, layer.origin, options).items():
        if key in STEP_REUSE and _is_empty(value):
            continue
        is_section = key in sections and isinstance(value, dict | None)  # an option may have a section's name
        if key in sections and not is_section and key not in options:
            raise UserError(f"{layer.origin}: '{key}' is a section.", "Give it indented `name: value` lines.")
        inner = _with_image_size(value or {}, layer.origin, options) if is_section else {key: value}
        for name, setting in inner.items():
            name = option_named(name, options)
            if name not in options:
                hint = option_hint(str(name), [*options, *sections]) or "See --help for the options."
                raise UserError(f"{layer.origin}: the option '{name}' is unknown.", hint)
            if is_section and options[name].section != key:
                home = f"under '{options[name].section}'" if options[name].section else "to the top level"
                raise UserError(f"{layer.origin}: '{name}' is not an option of '{key}'.", f"Move it {home}.")
            if name in flat:
                raise UserError(f"{layer.origin}: '{name}' is given twice.", "Keep one.")
            flat[name] = setting
    return flat


def _check_addresses(settings: Mapping[str, Any], origin: str) -> None:
    """This comes before validation, whose errors show the value."""
    for name, value in settings.items():
        if name == "datasets" and isinstance(value, list):
            for entry in (entry for entry in value if isinstance(entry, dict)):
                for key, own in entry.items():
                    _check_addresses(under_our_names({key: own}), origin)
        for text in (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)):
            if name in _MAY_BE_REMOTE:
                check_address(text, f"{origin}: {name}")
            elif name in _LOCAL and is_address(text):
                raise UserError(
                    f"{origin}: {name} is an address, and must be a local path.",
                    "Only csv_path, its clips and masks, and cache_folder may be in object storage.",
                )


def _flat_layers(layers: list[Layer], options: dict[str, Option]) -> Iterator[Layer]:
    """A file of datasets is read here, so that a run's config holds all that it says."""
    flags = {name: value for each in layers if each.origin == COMMAND_LINE for name, value in each.settings.items()}
    for layer in layers:
        settings = flatten(layer, options)
        _check_addresses(settings, layer.origin)
        path = settings.pop("dataset_config", None)
        yield Layer(layer.origin, settings)
        if path:
            if other := next((name for name in ("csv_path", "datasets", "data_root") if settings.get(name)), None):
                raise UserError(f"{layer.origin} has both dataset_config and {other}.", "Keep one.")
            listed = {"datasets": read_datasets(Path(str(path)).expanduser(), flags)}
            _check_addresses(listed, str(path))
            yield Layer(str(path), listed)


def resolve(schema: type[Config], layers: list[Layer]) -> Config:
    """A later value replaces an earlier one whole, so bucket tables are never mixed."""
    options = options_of(schema)
    values: dict[str, Any] = {}
    origins = {}
    for layer in _flat_layers(layers, options):
        settings = schema.spelt_out(dict(layer.settings))
        for group in schema.alternatives:
            if any(settings.get(name) for name in group):
                values = {name: value for name, value in values.items() if name not in group}
        values.update(settings)
        origins.update(dict.fromkeys(settings, layer.origin))
    nested: dict[str, Any] = {}
    for name, value in values.items():
        section = options[name].section
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        config = schema.model_validate(nested)
    except ValidationError as error:
        raise _explain(error, origins) from None
    for name in schema.unused:
        section, field = options[name]
        if getattr(getattr(config, str(section)), name) != field.default:
            raise UserError(f"{origins[name]}: {name} would have no effect here.", "Leave it out.")
    return config


def resolve_training(layers: list[Layer]) -> TrainConfig:
    return resolve(train_schema(layers), layers)


def flat_settings(config: Section, **dump_options: Any) -> dict[str, Any]:
    """Return a config's options by name, without their sections."""
    return flatten(Layer("", config.model_dump(**dump_options)), options_of(type(config)))


def changed(config: Config, origin: str, changes: Mapping[str, Any]) -> Config:
    return resolve(type(config), [Layer("The config", config.model_dump(mode="json")), Layer(origin, changes)])


def _explain(error: ValidationError, origins: dict[str, str]) -> UserError:
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    place = [str(part) for part in problem["loc"]]
    name = next((part for part in place if part in origins), None)
    if name is None and (subject := reason.partition(":")[0]) in origins:
        return UserError(f"{origins[subject]}: {reason}.", "See --help.")
    if name is None:
        return UserError(f"The settings conflict: {reason}.", "See --help.")
    if name == "config_version":
        return UserError(f"{origins[name]} has config_version {problem['input']!r}.", "Upgrade mindone-opensora.")
    where, value = ".".join(place[place.index(name) :]), repr(problem["input"])
    shown = f" = {value}" if len(value) < 80 else ""
    return UserError(f"{origins[name]}: {where}{shown} is not valid: {reason[0].lower()}{reason[1:]}.", "See --help.")


def dump(config: Section, flat: bool = False) -> str:
    """YAML that resolves to the same config."""
    settings, options = config.model_dump(mode="json"), options_of(type(config))
    for name in options_with(type(config), Trait.DEFERRED):
        section = str(options[name].section)
        if name not in getattr(config, section).model_fields_set:
            del settings[section][name]
    if flat:
        settings = flatten(Layer("", settings), options)
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    """Quotes every text that `read_yaml` might take for something else, and keeps lists on one line."""

    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        if isinstance(data, str) and (data == "None" or not data.isidentifier()):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)
