"""Prompts that have settings of their own. Those with the same are one generation, and all share the graphs."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Layer, flat_settings, resolve
from mindone_opensora.config.sampling import MAX_SAMPLES, PER_PROMPT, SampleConfig
from mindone_opensora.modeling.request import SampleRequest
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Embeddings, Generator
from mindone_opensora.sampling.prompt_files import prompt_rows
from mindone_opensora.sampling.requests import for_each_prompt, given_prompts, warn_of_overruled_settings

# Makes the generation of the rows at these places, which share the layer's settings.
Make = Callable[[Layer, list[int]], Generation]


class Job:
    """Its requests are numbered in the order of the rows. Each gets the video that it would get alone."""

    def __init__(self, rows: Sequence[Layer], make: Make) -> None:
        groups: dict[tuple, list[int]] = {}
        for place, row in enumerate(rows):
            groups.setdefault(tuple(sorted(row.settings.items())), []).append(place)
        self.generations = [_made(make, rows[places[0]], places) for places in groups.values()]
        by_row: dict[int, tuple[Generation, Sequence[SampleRequest]]] = {}
        for generation, places in zip(self.generations, groups.values(), strict=True):
            count = len(generation.requests) // len(places)
            by_row |= {
                place: (generation, generation.requests[at * count : (at + 1) * count])
                for at, place in enumerate(places)
            }
        pairs = [(by_row[place][0], request) for place in range(len(rows)) for request in by_row[place][1]]
        if len(pairs) > MAX_SAMPLES:
            raise UserError(f"The job has {len(pairs):,} samples, and the limit is {MAX_SAMPLES:,}.", "Divide the job.")
        self.requests = [request._replace(number=number) for number, (_, request) in enumerate(pairs)]
        self._owners = [generation for generation, _ in pairs]

    @property
    def config(self) -> SampleConfig:
        """It holds for the options that no row can set."""
        return self.generations[0].config

    def generation_of(self, request: SampleRequest) -> Generation:
        return self._owners[request.number]

    def _by_generation(self, requests: Sequence[SampleRequest]) -> dict[Generation, list[SampleRequest]]:
        found: dict[Generation, list[SampleRequest]] = {}
        for request in requests:
            found.setdefault(self.generation_of(request), []).append(request)
        return found

    def embed(self, requests: Sequence[SampleRequest], keep_encoder: bool = False) -> Embeddings:
        texts = (generation.texts(own) for generation, own in self._by_generation(requests).items())
        return self.generations[0].generator.embed(chain.from_iterable(texts), keep_encoder)

    def batches(self, requests: Sequence[SampleRequest]) -> list[Sequence[SampleRequest]]:
        return [batch for generation, own in self._by_generation(requests).items() for batch in generation.batches(own)]


def _made(make: Make, row: Layer, places: list[int]) -> Generation:
    try:
        return make(row, places)
    except UserError as error:
        if not row.settings or error.message.startswith(row.origin):
            raise
        raise UserError(f"{row.origin}: {error.message}", error.remedy) from error


def job_of(generator: Generator, config: SampleConfig) -> Job:
    """The job of `sample`."""
    warn_of_overruled_settings(config)
    sampling = config.sampling
    if not (sampling.prompt_path and sampling.row_settings):
        return Job([Layer("", {})], lambda *_: Generation(generator, config))
    prompts, shared = given_prompts(sampling), Layer("The settings", flat_settings(config, exclude_unset=True))
    lists: dict[str, Sequence[Any]] = {"captions": prompts}
    for name in PER_PROMPT:
        if values := getattr(config.conditioning, name):
            lists[name] = for_each_prompt(name, values, len(prompts))

    def make(row: Layer, places: list[int]) -> Generation:
        own = Layer(shared.origin, {name: [values[place] for place in places] for name, values in lists.items()})
        return Generation(generator, resolve(SampleConfig, [shared, own, row]))

    def decided(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name in sampling.row_settings}

    path = Path(sampling.prompt_path)
    return Job([Layer(f"Row {row.number} of {path}", decided(row.settings)) for row in prompt_rows(path)], make)
