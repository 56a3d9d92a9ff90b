"""The objective of all diffusion families: predict the process's target from noised latents."""

import dataclasses
import logging
import pkgutil
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from mindspore import nn

from mindone_opensora.backend import fast_kernels, kernels
from mindone_opensora.backend.graph import Batch
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.base.rng import generator
from mindone_opensora.conditioning.loss_mask import LossMask
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import DiffusionConfig, LoraConfig
from mindone_opensora.config.few_steps import FewSteps
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.data.cache import Cache
from mindone_opensora.data.cache.recorded import RecordedDataset
from mindone_opensora.data.controls import refuse_unread
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.loader import LoadedBatch, Preserved
from mindone_opensora.data.old_caches import OldTexts, in_old_files
from mindone_opensora.data.windows import Shape
from mindone_opensora.diffusion.loss import DenoisingLoss, loss_inputs
from mindone_opensora.layers.int8 import quantise, warn_if_slow
from mindone_opensora.layers.lora import Adapters, attach
from mindone_opensora.layers.parameter import named_parameters
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.autoencoder import sample_latents
from mindone_opensora.modeling.diffusion import Clips, DiffusionModel
from mindone_opensora.modeling.start import Start
from mindone_opensora.modeling.start_loras import StartLoras, few_steps_at, open_start_loras
from mindone_opensora.parallel.exchange import ONE_RANK, Exchange
from mindone_opensora.parallel.topology import ALONE, Group
from mindone_opensora.planning.card_model import CardModel
from mindone_opensora.planning.memory import DenoiserMemory, MemoryModel, as_on_a_card, require_half_precision
from mindone_opensora.planning.seconds import DenoiserTime
from mindone_opensora.planning.setup import Passes
from mindone_opensora.sampling.few_steps import brought_by
from mindone_opensora.training.cached import assume_encoders, encode_conditions, fill_before_training, open_cache
from mindone_opensora.training.objectives.adapting import Layout, adapted, layout_of
from mindone_opensora.training.objectives.embeddings import Embeddings, made_up_captions
from mindone_opensora.training.objectives.objective import Frozen, Networks, Objective, Trained, blank_pixels
from mindone_opensora.training.objectives.preservation import Preservation, check_preservation, preserved_inputs
from mindone_opensora.training.previews import Previews, asked_for
from mindone_opensora.weights.distilled import recorded
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.lora import kept

log = logging.getLogger(__name__)


class Denoising(Objective):
    def __init__(self, config: TrainConfig, resumed: Fields | None = None) -> None:
        if not isinstance(config, DiffusionConfig):
            raise UserError(f"{config.family} has no denoiser for {config.objective}.", "Leave objective unset.")
        check_preservation(config)
        self.config, self.seed, self._preserves = config, config.run.seed, config.preserves
        self.start = Start(config.model, config.trains_lora, resumed)
        self.starts = {"denoiser": self.start}  # by the names of the networks
        self.model: DiffusionModel = pkgutil.resolve_name(FAMILIES[config.family].opener)(config, self.start)
        self.loss_mask = LossMask(self.model.vae)
        self.model.conditions = [*self.model.conditions, self.loss_mask]
        if config.data.use_recorded_table and config.data.cache_folder:  # so that `plan` needs no encoders either
            assume_encoders(self.model, Cache(config.data.cache_folder))
        self.validates = bool(config.validation.val_csv_path)
        self.previews: Previews | None = None
        self._runs_the_vae = any(condition.runs_the_vae for condition in self.model.conditions)
        self._exchange, self._claims = ONE_RANK, True
        self._embeddings = Embeddings(self.model, self.seed)

    @cached_property
    def start_loras(self) -> dict[str, StartLoras]:
        return {name: open_start_loras(start, self.model.architecture) for name, start in self.starts.items()}

    @cached_property
    def few_steps(self) -> FewSteps | None:
        """The schedule on which the run's result is sampled, if it is distilled."""
        found = brought_by([few_steps_at(start, self.start_loras[name]) for name, start in self.starts.items()])
        if found:
            log.warning(
                "The run starts from distilled weights, and keeps their few steps. Training slowly undoes a "
                "distillation, so it is safer to train the plain model, and to add the speed-up in sampling."
            )
        return found

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.config.adapters(), self.model, list(self.start_loras.values()))

    @property
    def lora(self) -> LoraConfig:
        return self.layout.options

    def forget_start_loras(self) -> None:
        """Keep the adapters' form alone, for a network that is cut down to fewer blocks than those LoRAs have."""
        self.layout, self.start_loras = self.layout, dict.fromkeys(self.starts, StartLoras())

    def is_stored(self, kind: str) -> bool:
        """Whether the "text" or the "latent" encoder has done its work already."""
        in_cache = self.cache and self.cache.encoder_record(kind)
        return bool(in_cache) or (kind == "text" and in_old_files(self.config.data, kind))

    def with_companions(self, dataset: Dataset, data: DataConfig) -> Dataset:
        columns = [column for condition in self.model.conditions for column in condition.columns]
        refuse_unread(dataset, data, columns, self.model.name)
        if not isinstance(dataset, RecordedDataset):  # which has its companions already
            found = [condition.companions(dataset, data) for condition in self.model.conditions]
            dataset = dataclasses.replace(dataset, companions={name: each[name] for each in found for name in each})
        for condition in self.model.conditions:
            condition.expect(dataset, data)
        return dataset

    @property
    def varies_shapes(self) -> bool:
        return any(condition.varies_shapes for condition in self.model.conditions)

    def check_settings(self, dataset: Dataset, shapes: Sequence[BatchShape]) -> None:
        config = self.config
        if self.start.adapts and not (self.start.resumed or self.start.config.source()):
            raise UserError("A LoRA needs a model to adapt.", "Set pretrained_model_path, or train in full.")
        if config.model.base_lora_path and not (self.start.resumed or self.start.config.source()):
            raise UserError("base_lora_path needs a model to go into.", "Set pretrained_model_path.")
        self.model.check_shapes(shapes)
        few_steps = self.few_steps
        if not self.previews and (asked := asked_for(config.preview, config.data, self.model)):
            record = self.record_at(shapes[0])
            self.previews = Previews(self.model, asked, config.preview, record, {"seed": self.seed}, few_steps)
        self.build_network(kernels.PORTABLE)  # finds a misspelt LoRA target, and allocates nothing

    def keep_starts(self, world: Group) -> None:
        output = Path(str(self.config.run.output_path))
        for name, start in self.starts.items() if world.rank == 0 and self.start.adapts else ():
            start.keep_base(output)
            self.start_loras[name].keep(output)

    def store(self, dataset: Dataset, world: Group) -> None:
        self.keep_starts(world)  # before a cache takes hours to fill
        self.cache, self._claims = fill_before_training(self.model, dataset, self.config, world), world.rank == 0

    def use_stored(self) -> None:
        for start in self.starts.values():
            start.use_kept_base(Path(str(self.config.run.output_path)))

    def check_inputs(self, dataset: Dataset) -> None:
        model, config = self.model, self.config
        if config.data.cache_folder and not self.cache:
            self.cache = open_cache(model, dataset, config, self._claims)
        encodes = bool(self.validates or self.previews)
        if not encodes and in_old_files(config.data, "text") and (model.text.is_random or not self.start.weights):
            model.text.channels = OldTexts(dataset.names, config.data).text(0).shape[1]
        self.check_encoders(
            text=encodes or not self.is_stored("text"),
            video=encodes or self._runs_the_vae or not self.is_stored("latent"),
        )

    def check_encoders(self, text: bool, video: bool) -> None:
        """Check the weights of those that will run, and that all fit the denoiser."""
        model = self.model
        if text:
            model.text.check()
        for encoder in model.video_encoders() if video else ():
            encoder.check()
        model.fit_to_encoders()
        model.text.check_channels(model.text.channels, model.architecture.caption_channels)
        model.vae.check_channels(model.vae.space.channels, model.architecture.latent_channels)

    def adapt(self, network: nn.Cell, kernel_set: kernels.Kernels, switched: bool = False) -> Adapters:
        ranks, alpha, _ = self.layout
        return attach(network, ranks, alpha, kernel_set, switched or self._preserves, self.model.adapts)

    def base_network(self, kernel_set: kernels.Kernels, sequence: Group) -> nn.Cell:
        network = loading.build_network(self.model.architecture, kernel_set, sequence)
        return quantise(network, kernel_set) if self.config.model.int8 else network

    def build_network(self, kernel_set: kernels.Kernels, sequence: Group = ALONE) -> tuple[nn.Cell, Adapters | None]:
        """Build the network and any adapters on it, without their values."""
        network = self.base_network(kernel_set, sequence)
        if self.layout.ranks:
            return network, self.adapt(network, kernel_set)
        for name, parameter in named_parameters(network).items():
            if self.model.is_frozen(name):
                parameter.requires_grad = False
        return network, None

    def _fit_to_shapes(self, shapes: Sequence[BatchShape]) -> None:
        self.model.fit_to_encoders()
        for shape in shapes:
            self.model.check_size(*shape[1:])

    def set_up_network(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> None:
        model, runtime = self.model, self.config.runtime
        self._fit_to_shapes(shapes)
        self._dynamic, self._exchange, self._typical = dynamic, Exchange(sequence), shapes[0]
        if self.previews:
            self.previews.embed()  # now, so that previews alone never put T5 on the card beside the denoiser
        if self.is_stored("text"):
            model.text.release()
        bounds = model.bounds([*shapes, *self.previews.shapes] if self.previews else shapes, sequence.size)
        self.kernels = kernels.select("denoiser", runtime.dtype, runtime.enable_flash_attention).within(bounds)
        self.network, self.adapters = self.build_network(self.kernels, sequence)
        if self.config.model.int8:
            warn_if_slow(self.kernels)
        if self.start.weights:
            loading.say_which_weights(self.start.weights)

    def build(self, shapes: Sequence[BatchShape], dynamic: bool, sequence: Group) -> Networks:
        self.set_up_network(shapes, dynamic, sequence)
        model, pretrained = self.model, self.start.weights
        (name, loras), *_ = self.start_loras.items()
        denoiser = partial(model.denoiser, self.network, shapes[0][1:], sampling=False)
        loss = DenoisingLoss(denoiser(), model.variance_term(), self.loss_mask.is_used)
        if adapters := self.adapters:  # only a dry run gets here without a model to adapt
            base = pretrained or loading.new_weights(model.architecture, self.seed)
            start, frozen, config = adapted(adapters, base, loras, self.seed)
            terms = {"preservation": Preservation(denoiser(), adapters, dynamic)} if self._preserves else {}
            trained = Trained(loss, loss.inputs, adapters, start, config, loss.details, terms=terms)
            return Networks({name: trained}, [Frozen(adapters.base, frozen)])
        start = loading.random_weights(self.network, self.seed)
        if pretrained:
            merged = kept.merged_into(pretrained, list(loras.merged))
            fitted, fresh = model.fit_start(merged, start.shapes)
            start = loading.completed(fitted, self.network, tuple(fresh), self.seed)
        config = loading.describe_architecture(model.architecture) | recorded(self.few_steps)
        return Networks({name: Trained(loss, loss.inputs, self.network, start, config, loss.details)})

    def _moments(self, batch: LoadedBatch, rng: np.random.Generator) -> np.ndarray:
        if batch.moments is None:
            assert batch.pixels is not None
            return self.model.vae.moments(batch.pixels, self._exchange)
        if batch.is_by_frame:
            return self.model.vae.moments_from_frames(batch.moments, rng)
        return batch.moments

    def draw(self, batch: LoadedBatch, rng: np.random.Generator, held_out: bool = False) -> Batch:
        """Return the latents, the noise, the times and the denoiser's inputs. Their order is part of exact resume."""
        model, shape = self.model, batch.micro.bucket
        latents = model.vae.space.normalise(sample_latents(self._moments(batch, rng), rng))
        if added := model.latent_shape(shape)[1] - model.vae.space.latent_frames(shape[0]):
            latents = np.pad(latents, ((0, 0), (0, 0), (added, 0), (0, 0), (0, 0)), "edge")
        if held_out:
            texts = self._embeddings.of(batch)
        else:
            texts = self._embeddings.with_dropout(batch, self.config.empty_caption_share(), self.cache)
        given = dict(batch.conditions)
        if batch.pixels is not None:
            given["pixels"] = batch.pixels
            given |= encode_conditions(model, given)
        drawn = {
            "latents": latents,
            "noise": rng.standard_normal(latents.shape, np.float32),
            "timestep": model.training_times(shape).draw(rng, len(latents)),
            "x_mask": np.ones((len(latents), latents.shape[2]), bool),
        }
        for condition in model.conditions:
            drawn |= (
                condition.for_validation(given, drawn, rng) if held_out else condition.for_training(given, drawn, rng)
            )
        length = self._embeddings.padded_length(texts, self._dynamic)
        clips = Clips(texts, length, shape, batch.fps, 0 if held_out else self.config.caption_dropout())
        return drawn | model.training_inputs(clips, rng)

    def weighted(self, drawn: Batch, batch: LoadedBatch) -> Batch:
        weights = self.model.training_times(batch.micro.bucket).weights(drawn["timestep"])
        return loss_inputs(self.model.process, drawn, weights * batch.weights)

    def prepare(self, batch: LoadedBatch, rng: np.random.Generator) -> Batch:
        inputs = self.weighted(self.draw(batch, rng), batch)
        if not self._preserves:
            return inputs
        captions, stored, weights = batch.preserved or Preserved(batch.captions, batch.text, np.ones(len(batch.clips)))
        texts = self._embeddings.of(dataclasses.replace(batch, captions=captions, text=stored))
        length = self._embeddings.padded_length(texts, self._dynamic)
        clips = Clips(texts, length, batch.micro.bucket, batch.fps, caption_dropout=0)
        own_rng = generator(self.seed, "preservation", batch.micro.epoch, batch.micro.index)
        return inputs | preserved_inputs(inputs, self.model.training_inputs(clips, own_rng), weights)

    @property
    def prepares_on_the_host(self) -> bool:
        return not self._runs_the_vae and all(
            self.cache and self.cache.encoder_record(kind) for kind in ("text", "latent")
        )

    def at_level(self, drawn: Batch, share: float, shape: Shape) -> Batch:
        """Return the loss's inputs at the time that lies this share of the way from data to noise."""
        times = np.full(len(drawn["latents"]), self.model.training_times(shape).at(share))
        return loss_inputs(self.model.process, drawn | {"timestep": times})

    def expect_held_out(self, captions: Sequence[str]) -> None:
        if self.is_stored("text"):  # so that validation does not put T5 on the card beside the denoiser
            self._embeddings.held_out(captions)

    def validation_inputs(self, batch: LoadedBatch, rng: np.random.Generator, levels: int) -> list[Batch]:
        texts = self._embeddings.held_out(batch.captions)
        drawn = self.draw(dataclasses.replace(batch, text=texts), rng, held_out=True)
        return [self.at_level(drawn, (level + 0.5) / levels, batch.micro.bucket) for level in range(levels)]

    @property
    def has_previews(self) -> bool:
        return self.previews is not None

    def write_previews(self, folder: Path, write: bool) -> None:
        if self.previews:
            self.previews.write(self.network, folder if write else None, self.bring_in)
        # The validation loss or the previews may have loaded encoders that training does not use.
        if self.is_stored("text"):
            self.model.text.release()
        if self.is_stored("latent") and not self._runs_the_vae:
            for encoder in self.model.video_encoders():
                encoder.move_to_host()

    def record_at(self, typical: BatchShape) -> Fields:
        size = {"num_frames": str(typical.frames), "image_size": [typical.height, typical.width]}
        return self.model.record() | {"fps": self.config.frame_rate()} | size

    def record(self) -> Fields:
        return self.record_at(self._typical)

    def start_record(self) -> Fields | None:
        if self.start.adapts:
            return None
        return self.start.record() | self.start_loras["denoiser"].record

    def _expects(self, kind: str) -> bool:
        """Whether it is stored. `plan` has not opened the cache, and takes it to hold both kinds."""
        is_planned = bool(self.config.data.cache_folder or self.config.data.is_cached_by_default)
        return self.is_stored(kind) or (is_planned and not self.cache)

    @property
    def passes(self) -> Passes:
        return Passes(with_gradient=2, forward=1) if self._preserves else Passes()

    def memory(self, shapes: Sequence[BatchShape]) -> DenoiserMemory:
        runtime, preview = self.config.runtime, self.config.preview
        require_half_precision(runtime)
        self._fit_to_shapes(shapes)
        decodes = self.validates or preview.has_prompts
        network, adapters = self.build_network(as_on_a_card())
        return DenoiserMemory(
            self.model,
            adapters or network,
            self.lora,
            holds_vae=decodes or self._runs_the_vae or not self._expects("latent"),
            holds_text_encoder=not self._expects("text"),
            is_fast=runtime.fast_kernels and runtime.jit_level == "O1" and not fast_kernels.are_ruled_out(),
            adapter_sets=self.passes.adapter_sets,
        )

    def times(self, memory: MemoryModel, card: CardModel, dynamic: bool) -> DenoiserTime:
        assert isinstance(memory, DenoiserMemory)
        encodes = (not self._expects("latent"), not self._expects("text"))
        counts = (memory.denoiser.values, memory.text.values, memory.trained)
        frozen = (memory.in_blocks.bytes, memory.int8_share)
        return DenoiserTime(self.model, self.lora, *counts, card, dynamic, *encodes, self.passes, *frozen)

    def blank_batch(
        self,
        shape: BatchShape,
        with_vae: bool,
        tokens: int | None = None,
        pixels_of: Callable[[BatchShape], np.ndarray] = blank_pixels,
    ) -> LoadedBatch:
        model, conditions = self.model, Batch()
        batch = dataclasses.replace(
            super().blank_batch(shape, with_vae), text=made_up_captions(model, shape.samples, tokens)
        )
        for condition in model.conditions:
            conditions |= condition.made_up_companions(shape, pixels_of)
        if with_vae:
            return dataclasses.replace(batch, conditions=conditions)
        for condition in model.conditions:
            conditions |= {name: np.ones(size, np.float32) for name, size in condition.encoded_shapes(shape).items()}
        space = model.vae.space
        moments = np.ones((shape.samples, 2 * space.channels, *space.latent_size(*shape[1:])), np.float32)
        return dataclasses.replace(batch, pixels=None, moments=moments, conditions=conditions)

    def costliest_batch(self, shape: BatchShape) -> LoadedBatch:
        batch = self.blank_batch(shape, with_vae=not self.is_stored("latent"))
        if self.is_stored("text"):
            return batch
        return dataclasses.replace(batch, text=None, captions=["a " * self.model.text.max_tokens] * shape.samples)
