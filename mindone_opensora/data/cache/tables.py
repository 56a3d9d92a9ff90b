"""Finds, among the tables that a cache has recorded, the one that a config means."""

import logging
from datetime import datetime
from typing import Any, TypeVar

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.load import Layer, flat_settings, resolve
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.cache import REFILL, WITHOUT_FOOTAGE, Cache, Contents, claiming_options
from mindone_opensora.data.cache.claims import Claim, all_claims, arrays_of
from mindone_opensora.data.cache.keys import TextNeeds
from mindone_opensora.data.cache.recorded import RecordedDataset, from_arrays, reading_options
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.losses import load_training_set
from mindone_opensora.data.table import table_exists
from mindone_opensora.data.text_files import printable

log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=TrainConfig)


def cache_of(config: DiffusionConfig) -> Cache:
    return Cache(str(config.data.cache_folder), TextNeeds(config.keeps_words(), config.empty_caption_share() > 0))


def _paths(tables: list[dict[str, Any]]) -> tuple[str, ...]:
    return tuple(str(each["csv_path"]) for each in tables)


def _tables_of(config: DataConfig) -> list[dict[str, Any]]:
    return [reading_options(each) for each in config.each_dataset()]


def _whole_claims(cache: Cache) -> list[Claim]:
    """Return those that have embeddings and latents of the cache's present encoders, the newest first."""
    encoders = [cache.encoder_digest("text"), cache.encoder_digest("latent")]
    return [claim for claim in all_claims(cache.files).values() if all(encoders) and claim.encoders == encoders]


def _claims_on(cache: Cache, config: DataConfig) -> list[Claim]:
    """Return those whose tables were named as the config names its own."""
    return [claim for claim in _whole_claims(cache) if _paths(claim.tables) == _paths(_tables_of(config))]


def _differences(given: dict[str, Any], recorded: dict[str, Any]) -> list[str]:
    return [
        f"{name} {recorded.get(name, 'unset')}, not {given.get(name, 'unset')}"
        for name in {**given, **recorded}
        if given.get(name) != recorded.get(name)
    ]


def _other_options(cache: Cache, differences: list[str]) -> UserError:
    return UserError(
        f"The cache {cache.files} was made with {printable(listing(list(dict.fromkeys(differences)), 5))}.",
        "Give the same options as then, or run `cache` with these where the footage is.",
    )


def _recorded_options(cache: Cache, config: DataConfig) -> dict[str, Any]:
    """Return the options with which the cache found and read its table, where the config leaves them unset."""
    is_named = bool(config.csv_path or config.datasets)
    claims = _claims_on(cache, config) if is_named else _whole_claims(cache)
    if not claims:
        others = listing([repr(path) for claim in _whole_claims(cache) for path in _paths(claim.tables)], 3)
        raise UserError(
            f"The cache {cache.files} records {f'the table {others}, and not this one' if others else 'no table'}.",
            f"Check both paths. {REFILL}" if is_named else f"Pass --csv_path. {REFILL}",
        )
    fields = type(config).model_fields
    given = {name: value for name, value in reading_options(config).items() if value != fields[name].default}
    fitting = [claim for claim in claims if given.items() <= claim.options.items()]
    if not fitting:
        raise _other_options(cache, _differences(given, {name: claims[0].options.get(name) for name in given}))
    if len(tables := dict.fromkeys(_paths(claim.tables) for claim in fitting)) > 1:
        raise UserError(
            f"The cache {cache.files} records several tables: {listing([repr(', '.join(each)) for each in tables])}.",
            "Name one as it stands here, with --csv_path or --dataset_config, and pass --use_recorded_table True.",
        )
    unset = reading_options(config).keys() - given.keys() | (set() if is_named else {"datasets"})
    choices = [
        {name: value for name, value in claim.options.items() if name in unset and value != fields[name].default}
        for claim in fitting
    ]
    # A record that needs no further option is the one that is meant.
    if len({str(each) for each in choices}) > 1 and {} not in choices:
        ways = sorted({name for each in choices for name in each if any(o.get(name) != each[name] for o in choices)})
        raise UserError(
            f"The cache {cache.files} records its table with several values of {listing(ways)}.",
            f"Give the one to train with, or delete the others' files in {cache.files / 'claims'}.",
        )
    return min(choices, key=len)


def _open_recorded(cache: Cache, config: DataConfig) -> RecordedDataset:
    """Return the newest record of the config's table that has all the windows which the config asks for."""
    tables, windows = _tables_of(config), [claiming_options(each) for each in config.each_dataset()]
    causes = []
    for claim in _claims_on(cache, config):
        differences = [text for pair in zip(tables, claim.tables, strict=True) for text in _differences(*pair)]
        differences += _differences({"keep_words": cache.needs.keeps_words}, {"keep_words": claim.keeps_words})
        if not differences:
            with doing(f"Reading the table in {cache.files}"), arrays_of(cache.files, claim) as arrays:
                dataset = from_arrays(arrays, claim, config)
            differences = [text for pair in zip(windows, claim.windows, strict=True) for text in _differences(*pair)]
            if not differences or Contents(cache, dataset, config).keys.are_within(dataset.inventory):
                when = f"{datetime.fromtimestamp(claim.written):%Y-%m-%d %H:%M}"
                log.info("Training on %s as the cache recorded it on %s.", printable(claim.table), when)
                return dataset
        causes.append(differences)
    if not causes:
        raise UserError(f"The cache {cache.files} has no record of this table.", REFILL)
    raise _other_options(cache, min(causes, key=len))


def with_recorded_table(config: Config) -> Config:
    """Let the cache stand in for the table if that is asked for, if none is named, or if the named one is not here."""
    data = config.data
    if data.use_recorded_table and not data.cache_folder:
        raise UserError("use_recorded_table needs the cache that holds the record.", "Pass --cache_folder.")
    if not (isinstance(config, DiffusionConfig) and data.cache_folder) or config.learns_from_prompts:
        return config
    cache = cache_of(config)
    if not data.use_recorded_table and (data.csv_path or data.datasets):
        is_here = any(table_exists(str(each.csv_path)) for each in data.each_dataset())
        if is_here or not _claims_on(cache, data):
            return config
    recorded = Layer(f"The cache {cache.files}", _recorded_options(cache, data) | {"use_recorded_table": True})
    if taken := sorted(recorded.settings.keys() - {"csv_path", "use_recorded_table"}):
        log.info("Taking %s from the cache's record.", listing(taken))
    return resolve(type(config), [Layer("The settings", flat_settings(config, exclude_unset=True)), recorded])


def training_set(config: TrainConfig) -> Dataset:
    """The config has been through `with_recorded_table`."""
    if not (isinstance(config, DiffusionConfig) and config.data.cache_folder):
        return load_training_set(config)
    if config.data.use_recorded_table:
        return _open_recorded(cache_of(config), config.data)
    try:
        return load_training_set(config)
    except UserError as error:
        if _claims_on(cache_of(config), config.data):
            raise UserError(error.message, f"{error.remedy} {WITHOUT_FOOTAGE}") from error
        raise
