"""Teaches a flow to sample in a few steps. Its student and its critic are two LoRAs on the one frozen teacher."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from mindspore import nn

from mindone_opensora.backend import kernels
from mindone_opensora.backend.graph import Batch, to_array
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.rng import generator
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import DiffusionConfig, DropoutConfig
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import BatchSource, LoadedBatch
from mindone_opensora.diffusion.loss import Denoiser, DenoisingLoss
from mindone_opensora.diffusion.matching import MatchingLoss, Origin, Phase
from mindone_opensora.diffusion.passes import Prediction
from mindone_opensora.diffusion.solvers import Predict, where_frames
from mindone_opensora.layers.lora import Adapters
from mindone_opensora.media.write import write_clip
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.diffusion import DiffusionModel, Prompts
from mindone_opensora.modeling.request import Files, SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.modeling.start_loras import few_steps_at
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.planning.setup import Passes
from mindone_opensora.sampling.requests import check_requests, numbered
from mindone_opensora.sampling.sampler import guided, starting_point
from mindone_opensora.sampling.settings import Defaults, negative_prompt_of, settings_of
from mindone_opensora.training.cached import StoredTexts
from mindone_opensora.training.objectives.adapting import adapted
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.objectives.embeddings import made_up_captions
from mindone_opensora.training.objectives.objective import Frozen, Networks, Trained, under, with_prefix
from mindone_opensora.training.prompt_loader import PromptBatch, PromptLoader
from mindone_opensora.training.prompt_sets import PromptSet
from mindone_opensora.weights.distilled import recorded
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

STUDENT, CRITIC, TEACHER = "student", "critic", "teacher"
_NEGATIVE = "negative/"


def _refuse_what_cannot_apply(config: DiffusionConfig) -> None:
    if config.model.initial_lora_path:
        raise UserError("initial_lora_path is set, and a student begins as its teacher.", "Give it as lora_path.")
    if not config.trains_lora:
        raise UserError("The student and its critic are LoRAs, and they have no rank.", "Set lora_rank, as to 64.")
    if config.validation.val_csv_path:
        raise UserError(
            "val_csv_path is set, and no loss tells how good a student is.", "Unset it, and run `evaluate`."
        )
    if config.preserves:
        raise UserError("preservation_weight is set, and a student learns from its teacher alone.", "Unset it.")
    if config.distillation_options().high_noise_steps and not config.model.side():
        raise UserError("high_noise_steps is set, and the model has no experts.", "Unset it.")
    if config.model.side() in ("high", "low"):
        raise UserError("One expert cannot be distilled without the other.", "Pass --expert both.")


def _mention_options_of_denoising(config: DiffusionConfig, model: DiffusionModel) -> None:
    used = {*model.record(), *(name for condition in model.conditions for name in condition.example_options)}
    for section in (part for _, part in config if isinstance(part, DropoutConfig)):
        for name in section.model_dump(exclude_defaults=True, exclude=used):
            log.warning("%s has no effect in distillation.", name)


class Distillation(Denoising):
    """`prepare` gives a batch's conditions. Its noise is drawn later, by the batch's place and the network's role."""

    def __init__(self, config: TrainConfig, resumed: Fields | None = None) -> None:
        if isinstance(config, DiffusionConfig):
            _refuse_what_cannot_apply(config)
        super().__init__(config, resumed)
        self.model.require_flow()
        self.options = self.config.distillation_options()
        self.few_steps = self.schedule = self.options.schedule()
        self.phases = {"denoiser": Phase.whole(self.schedule)}  # by the students' names
        self.loader: PromptLoader | None = None
        self.batches_ahead = 0  # of which the loader can tell
        self._runs_the_vae = any(condition.example_share for condition in self.model.conditions)
        self._output = Path(str(self.config.run.output_path))

    def _sampling(self, shape: BatchShape) -> SampleConfig:
        """Return the options with which the teacher is sampled."""
        given: Fields = {"guidance_scale": self.options.guidance_scale}
        if self.options.negative_prompt is not None:
            given["negative_prompt"] = self.options.negative_prompt
        record = Layer("The run", self.record_at(shape))
        defaults = Defaults(type(self.model), self.model.architecture, record, len(self.starts))
        return defaults.under(resolve(SampleConfig, [Layer("The settings", given)]))

    def _set_size(self, shape: BatchShape) -> None:
        config = self._sampling(shape)
        self._settings: SampleSettings = settings_of(config, self.model)
        self._conditioning, self._negative = config.conditioning, negative_prompt_of(config.sampling, self.model)

    def record_at(self, typical: BatchShape) -> Fields:
        return super().record_at(typical) | self.options.model_dump(include={"aes"}, exclude_none=True)

    def is_stored(self, kind: str) -> bool:
        return kind == "text" or not self._runs_the_vae

    def with_companions(self, dataset: Dataset, data: DataConfig) -> Dataset:
        assert isinstance(dataset, PromptSet)
        footage = super().with_companions(dataset.footage, data) if dataset.footage else None
        return dataclasses.replace(dataset, footage=footage)

    def check_settings(self, dataset: Dataset, shapes: Sequence[BatchShape]) -> None:
        assert isinstance(dataset, PromptSet)
        super().check_settings(dataset, shapes)
        if any(few_steps_at(start, self.start_loras[name]) for name, start in self.starts.items()):
            raise UserError("The teacher is distilled already, or has a speed-up LoRA.", "Name the plain model.")
        _mention_options_of_denoising(self.config, self.model)
        self._set_size(shapes[0])
        if not dataset.footage:
            requests = [*dataset.requests, *dataset.held_out]
            for request in requests:
                self.model.text.require_readable(request.prompt, "The prompt")
            check_requests(requests, self._settings, self._conditioning, self.model)
            self._runs_the_vae = any(request.files for request in requests)
        self.check_encoders(text=True, video=True)

    @cached_property
    def texts(self) -> StoredTexts:
        return StoredTexts(self.model, f"{self.config.data.cache_folder or self._output}/prompts", self.config)

    def store(self, dataset: Dataset, world: Group) -> None:
        assert isinstance(dataset, PromptSet)
        self.keep_starts(world)
        if world.rank == 0:
            dataset.write_held_out(self.model, self._output)
        self.texts.fill([*dataset.captions, *([] if self._negative is None else [self._negative])], world)

    def check_inputs(self, dataset: Dataset) -> None:
        """The encoders were checked before the prompts were embedded."""

    def open_loader(self, dataset: Dataset, data: DataConfig, seed: int) -> AbstractContextManager[BatchSource]:
        assert isinstance(dataset, PromptSet)
        with_files = partial(dataset.with_files, model=self.model, folder=self._output)
        self.loader = PromptLoader(dataset, self.texts, with_files, self.batches_ahead)
        return nullcontext(self.loader)

    def build_network(self, kernel_set: kernels.Kernels, sequence: Group = ALONE) -> tuple[nn.Cell, Adapters]:
        network = self.base_network(kernel_set, sequence)
        self.learners = {role: self.adapt(network, kernel_set, switched=True) for role in (STUDENT, CRITIC)}
        self._role: str | None = None
        return network, self.learners[STUDENT]

    def _denoiser(self, shape: BatchShape) -> Denoiser:
        """That of sampling, unless it takes its text projected, as adapters on the projection could then not learn."""
        denoiser = self.model.denoiser(self.network, shape[1:], sampling=True)
        return self.model.denoiser(self.network, shape[1:], sampling=False) if denoiser.text_inputs else denoiser

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> Networks:
        self.set_up_network(shapes, dynamic, sequence)
        self._set_size(shapes[0])
        self._forward = Prediction(self._denoiser(shapes[0]), dynamic, "the forward pass")
        self._losses = MatchingLoss(self._denoiser(shapes[0])), DenoisingLoss(self._denoiser(shapes[0]))
        students, critics, bases = {}, {}, []
        for place, name in enumerate(self.phases):
            weights = self.starts[name].weights or loading.new_weights(self.model.architecture, self.seed + place)
            start, base, config = adapted(self.learners[STUDENT], weights, self.start_loras[name], self.seed + place)
            students[name], critics[name] = self._pair(name, start, config, self.seed + len(self.phases) + place)
            bases.append(base)
        log.info("The student learns %s, from a guidance of %g.", self.schedule.describe(), self._settings.guidance)
        return self._networks(students, critics, bases)

    def _pair(self, name: str, start: Weights, config: Fields, seed: int) -> tuple[Trained, Trained]:
        (matching, denoising), every = self._losses, self.options.critic_updates
        student = Trained(
            matching,
            matching.inputs,
            self.learners[STUDENT],
            start,
            config | recorded(self.schedule),
            is_due=lambda update: update % every == 0,
            own_updates=lambda updates: updates // every,
            inputs_for=partial(self._inputs, name, STUDENT),
        )
        optimizer = self.config.optimizer
        factor = self.options.critic_learning_rate / optimizer.start_learning_rate
        critic = Trained(
            denoising,
            denoising.inputs,
            self.learners[CRITIC],
            loading.random_weights(self.learners[CRITIC], seed),
            config,
            inputs_for=partial(self._inputs, name, CRITIC),
            optimizer={
                "start_learning_rate": self.options.critic_learning_rate,
                "end_learning_rate": factor * optimizer.end_learning_rate,
            },
            averaged=False,
        )
        return student, critic

    def _networks(self, students: dict[str, Trained], critics: dict[str, Trained], bases: list[Weights]) -> Networks:
        return Networks(students | {CRITIC: critics["denoiser"]}, [Frozen(self.learners[STUDENT].base, bases[0])])

    def switch_to(self, role: str) -> None:
        if role != self._role:
            for name, adapters in self.learners.items():
                adapters.switch(name == role)
            self._role = role

    def predictor(self, role: str, conditions: Batch) -> Predict:
        def predict(noisy: np.ndarray, timestep: np.ndarray, x_mask: np.ndarray) -> np.ndarray:
            self.switch_to(role)
            prediction = self._forward(conditions | {"noisy": noisy, "timestep": timestep, "x_mask": x_mask})
            return to_array(prediction)[:, : noisy.shape[1]]

        return predict

    def teacher(self, prepared: Batch) -> Predict:
        """The halves of guidance take turns, so that one graph serves all passes."""
        prompted, negative = (self.predictor(TEACHER, each) for each in (prepared, under(_NEGATIVE, prepared)))
        settings = self._settings
        if not settings.is_guided:
            return prompted
        return lambda *state: guided(prompted(*state), negative(*state), settings.guidance, settings.guided_channels)

    def rng_of(self, prepared: Batch, purpose: str) -> np.random.Generator:
        return generator(self.seed, purpose, *prepared["place"].tolist())

    def origin(self, name: str, prepared: Batch, rng: np.random.Generator) -> Origin:
        given, is_noisy = prepared["latents"], prepared["x_mask"]
        return Origin(where_frames(is_noisy, rng.standard_normal(given.shape, np.float32), given), is_noisy)

    def _inputs(self, name: str, role: str, update: int, prepared: Batch) -> Batch:
        phase, rng = self.phases[name], self.rng_of(prepared, role)
        turn = phase.draw_turn(generator(self.seed, f"{role}'s turn", update))  # all ranks must run as many passes
        origin, student = self.origin(name, prepared, rng), self.predictor(STUDENT, prepared)
        if role == CRITIC:
            inputs = phase.critic_inputs(student, origin, turn, rng)
        else:
            critic = self.predictor(CRITIC, prepared)
            inputs = phase.student_inputs(student, critic, self.teacher(prepared), origin, turn, rng)
        self.switch_to(role)
        return prepared | inputs

    def _negative_text(self, batch: LoadedBatch) -> np.ndarray | None:
        if self._negative is None:
            return None
        return self.texts.read(self._negative) if isinstance(batch, PromptBatch) else made_up_captions(self.model, 1)[0]

    def _requests(self, batch: LoadedBatch) -> Sequence[SampleRequest]:
        if isinstance(batch, PromptBatch):
            return batch.requests
        return numbered([SampleRequest("", ("",), self._blank_files)] * len(batch.clips))

    @cached_property
    def _blank_files(self) -> Files:
        """Stand-ins for a batch without data."""
        keys = [key for condition in self.model.conditions for key in condition.accepted if self._runs_the_vae]
        self._scratch = TemporaryDirectory()
        write_clip(path := Path(self._scratch.name, "blank.png"), np.zeros((1, *self._settings.size, 3), np.uint8), 1)
        return dict.fromkeys(keys, (path,))

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        return self.conditions_of(batch)

    def conditions_of(self, batch: LoadedBatch) -> Batch:
        """Return the denoiser's inputs as sampling makes them, with zeros in the frames that are not given."""
        model, settings, place = self.model, self._settings, (batch.micro.epoch, batch.micro.index)
        requests = self._requests(batch)
        sources = [partial(generator, self.seed, "conditions", *place, slot) for slot in range(len(requests))]
        blank = np.zeros((len(requests), *model.latent_shape(settings.shape)), np.float32)
        sampled = SampleBatch(settings, requests, sources, self._conditioning, exchange=self._exchange)
        given = starting_point(model, sampled, blank)
        if not np.isin(edit_ratios := given.pop("edit_ratios"), (0, 1)).all():
            raise UserError("A mask_strategy has an edit ratio, which a student cannot learn.", "Leave the ratio out.")
        assert batch.text is not None
        length = None if self._dynamic else model.architecture.model_max_length
        inputs, negative = model.sampling_inputs(settings, Prompts(batch.text, self._negative_text(batch), length))
        return (
            inputs | with_prefix(_NEGATIVE, negative) | given | {"x_mask": edit_ratios == 1, "place": np.array(place)}
        )

    def write_previews(self, folder: Path, write: bool) -> None:
        self.switch_to(STUDENT)
        super().write_previews(folder, write)

    def _expects(self, kind: str) -> bool:
        return self.is_stored(kind)

    @property
    def passes(self) -> Passes:
        steps = float(np.mean([len(phase.sigmas) for phase in self.phases.values()]))
        rollout, scoring = (steps + 1) / 2, 2 + (self.options.guidance_scale != 1)
        # Of two experts, the first one's critic takes all of its steps, and the second begins with those.
        of_critic = rollout if len(self.phases) == 1 else steps + rollout / 2
        share = 1 / self.options.critic_updates
        return Passes(1 + share, of_critic + share * (rollout + scoring), adapter_sets=2)
