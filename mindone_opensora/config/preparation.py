"""The config of `prepare`."""

from urllib.parse import urlsplit

from pydantic import field_validator, model_validator

from mindone_opensora.config.data import Encoding
from mindone_opensora.config.schema import CONFIG_VERSION
from mindone_opensora.config.section import Section, option

_PROMPT = (
    "These are frames of one shot, in order, or a single picture. Write a caption for it in one paragraph of at most "
    "80 words: the subject, what it does, the scene and the light, and how the camera moves. "
    "Describe only what can be seen, and do not mention frames or pictures."
)


class ScenesConfig(Section):
    cut_ratio: float = option(2.5, "A cut changes the picture this many times as much as the frames around it.", gt=1)
    min_cut_change: float = option(8, "A cut also changes it by at least this much, of 255.", gt=0, le=255)
    min_seconds: float = option(1, "Drop shorter scenes; by default, -c's shortest bucket replaces it.", ge=0, le=3600)
    max_seconds: float = option(10, "Divide longer scenes; by default, -c's buckets may change it.", ge=0.1, le=86_400)
    crop_borders: bool = option(True, "Write black borders into the `crop` column.")
    border_level: int = option(10, "A border is at most this bright, of 255. A change decodes again.", ge=0, le=128)

    @model_validator(mode="after")
    def _parts_are_long_enough(self) -> "ScenesConfig":
        if self.max_seconds < 2 * self.min_seconds:
            raise ValueError("max_seconds must be at least twice min_seconds, or a scene's parts could be too short")
        return self


class FiltersConfig(Section):
    min_brightness: int = option(12, "Darker frames, of 255, are black and end a fade. 0 keeps them.", ge=0, le=255)
    min_motion: float = option(0.1, "Drop clips with less motion as frozen. 0 keeps them.", ge=0, le=255)
    max_motion: float = option(255, "Drop clips with more motion as frantic.", ge=0, le=255)
    min_sharpness: float = option(10, "Drop clips with less sharpness as blurred. 0 keeps them.", ge=0)
    duplicate_distance: int = option(
        15, "Clips whose hashes differ in at most this many of 192 bits are duplicates. -1 keeps them.", ge=-1, le=31
    )


class CaptionsConfig(Section):
    caption: str | None = option(None, "Caption for every clip that has no .txt beside its file.", max_length=9000)
    trigger_word: str | None = option(None, "Replaces [trigger], or goes in front of each caption.", max_length=200)
    caption_url: str | None = option(None, "OpenAI-compatible address of a vision model, as in http://HOST:8000/v1.")
    caption_model: str | None = option(None, "The model's name at that address.", max_length=200)
    caption_key_variable: str = option("CAPTION_API_KEY", "Name of the environment variable with the API key.")
    caption_prompt: str = option(_PROMPT, "What the model is asked.", min_length=1, max_length=10_000)
    caption_frames: int = option(4, "Most frames that the model is shown of a clip.", ge=1, le=32)
    caption_max_tokens: int = option(1024, "Most tokens of a reply, with a reasoning model's thoughts.", ge=1, le=2**17)
    caption_timeout: float = option(120, "Seconds to wait for the whole of a reply.", gt=0, le=3600)
    caption_retries: int = option(3, "Further tries after a timeout, a rate limit or an empty reply.", ge=0, le=20)
    caption_requests: int = option(4, "Requests under way at once from each host.", ge=1, le=256)

    @field_validator("caption", "trigger_word", "caption_model", "caption_prompt")
    @classmethod
    def _is_text(cls, value: str | None) -> str | None:
        if value is not None and not value.strip():
            raise ValueError("it is empty")
        return value and value.strip()

    @model_validator(mode="after")
    def _names_one_source(self) -> "CaptionsConfig":
        if bool(self.caption_url) != bool(self.caption_model):
            raise ValueError("caption_url and caption_model are needed together")
        if self.caption_url and self.caption:
            raise ValueError("caption and caption_url are both for the clips without a .txt; choose one")
        if self.caption_url:  # checked here, since a field's own error would print a password in the address
            parts = urlsplit(self.caption_url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("caption_url should look like http://HOST:8000/v1")
            if "@" in parts.netloc or parts.query:
                raise ValueError("caption_url may hold no password or query; set the variable CAPTION_API_KEY instead")
        return self


class PrepareConfig(Section):
    config_version: int = option(CONFIG_VERSION, "Version of the config format.", ge=1, le=CONFIG_VERSION)
    output_path: str | None = option(None, "Folder for the tables and the page.")
    val_fraction: float = option(0.1, "Share of the source files that is held out. 0 holds out none.", ge=0, lt=1)
    discard_edits: bool = option(False, "Forget what you have changed, added and deleted in the tables.")
    table_encoding: Encoding = option(None, "Encoding of the tables and captions that are not UTF-8, as in gbk.")
    num_parallel_workers: int | None = option(None, "Decoders of each host; by default one a core.", ge=1, le=1024)
    decode_timeout: float = option(120, "Seconds without progress after which a file is given up.", gt=0, le=86_400)

    scenes: ScenesConfig = ScenesConfig()
    filters: FiltersConfig = FiltersConfig()
    captions: CaptionsConfig = CaptionsConfig()

    def check_complete(self) -> None:
        self.require("output_path")
