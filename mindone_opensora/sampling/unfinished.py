"""Finds what an interrupted `sample` has left, so that the same command makes only the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import stamp, value_digest
from mindone_opensora.config.load import flat_settings, options_with
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.section import Trait
from mindone_opensora.modeling.request import SampleRequest
from mindone_opensora.sampling.files import LATENT_FOLDER, latent_files, media_file, read_latents, read_settings
from mindone_opensora.sampling.job import Job
from mindone_opensora.weights.store import Weights


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in dict.fromkeys(paths)]


def job_digest(job: Job, experts: Sequence[Weights]) -> str:
    """Return what identifies the prompts, the settings, the weights and the conditions' files."""
    files = [path for expert in experts for path in expert.files]
    for request in job.requests:
        files += [path for path in chain(*request.files.values(), request.texts) if isinstance(path, Path)]
    # A job may go on with other values of these, as after running out of memory.
    of_the_machine = options_with(SampleConfig, Trait.MACHINE) - {"dtype"}
    decisive = []
    for each in job.generations:
        sampling, settings = each.config.sampling, flat_settings(each.config, mode="json")
        is_exact = not (sampling.int8 or sampling.sparsity)
        left_out = of_the_machine | ({"int8", "sparsity", "dense_share"} if is_exact else set())
        decisive.append({name: value for name, value in settings.items() if name not in left_out})
    places = {generation: place for place, generation in enumerate(job.generations)}
    owners = [places[job.generation_of(request)] for request in job.requests]
    return value_digest([decisive, owners, repr(job.requests), _stamps(files)])


class Remains:
    """Half-written files, and names that were claimed and never filled, as a kill leaves them.

    They are listed when a job starts, and removed later if they have not changed, since a live job's would have.
    """

    def __init__(self, folder: Path) -> None:
        partial = [*folder.glob(".partial-*"), *(folder / LATENT_FOLDER).glob(".partial-*")]
        stems = Counter(path.stem for path in partial)  # files that share one are a whole sample
        self._partial = {path: stamp(path) for path in partial if stems[path.stem] == 1}
        self._claims: dict[str, list[tuple[Path, str | None]]] = defaultdict(list)  # by the sample's number
        for path in folder.glob("[0-9][0-9][0-9]*-*.json"):
            if (then := stamp(path)) and then.startswith("0 "):  # which is its size
                self._claims[path.name.partition("-")[0]].append((path, then))

    def free_name(self, name: str) -> None:
        for path, then in self._claims.pop(name.partition("-")[0], ()):
            if path.name.startswith(name) and stamp(path) == then:
                path.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        for path, then in self._partial.items():
            if stamp(path) == then:
                path.unlink(missing_ok=True)


class Left(NamedTuple):
    """What there is to do."""

    requests: Sequence[SampleRequest]
    stems: dict[int, Path]  # by a request's number: the name that it has been given already
    latents: dict[int, Path]  # of those that only need decoding


def what_is_left(job: Job, folder: Path, digest: str) -> Left:
    """Each request is made equally often, so a command that has finished makes all of them again."""
    finished: dict[int, int] = defaultdict(int)
    stems, latents = {}, {}
    for path in sorted(folder.glob("[!.]*.json")):
        with suppress(UserError):  # another program's file
            settings, stem = read_settings(path), path.with_suffix("")
            if settings.get("job") != digest:
                continue
            number, stored = settings["number"], [each for each in latent_files(stem) if each.is_file()]
            if media_file(stem) and not latent_files(stem)[0].exists():  # their removal is the last step
                finished[number] += 1
            elif not stored or len(read_latents(stored[0])) < job.config.conditioning.loop:
                stems[number] = stem
            elif job.config.sampling.use_vae_decode:
                stems[number], latents[number] = stem, stored[0]
            else:
                finished[number] += 1
    least = min(finished[request.number] for request in job.requests)
    return Left([request for request in job.requests if finished[request.number] == least], stems, latents)
