"""Asks a vision model for captions, at the address that the user has named."""

import base64
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
from tqdm import tqdm

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import value_digest, write_text
from mindone_opensora.config.preparation import CaptionsConfig
from mindone_opensora.data.text_files import printable
from mindone_opensora.data.workers import in_order
from mindone_opensora.preparation.clips import Clip

MAX_FAILURES_IN_A_ROW = 10
_MAX_TOKENS = 1024
_LONGEST = 9000  # characters, which leaves room for a trigger word
_OPENING = re.compile(
    r"^(?:in (?:the|this) (?:video|clip|image|picture|photo),"
    r"|(?:the|this|these) (?:video|clip|image|picture|photo|frame)s? (?:show|depict|feature|capture|display)s?)\s+",
    re.IGNORECASE,
)


class NoCaption(Exception):
    """The model gave none for this clip. The next may fare better."""


class NoService(NoCaption):
    """The server is away, overloaded or broken."""


def tidy(reply: str) -> str:
    """One line, without a reasoning model's thoughts or a stock opening."""
    text = " ".join(re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", reply.rpartition("</think>")[2]).split())
    rest = _OPENING.sub("", text)
    return text if rest == text else rest[:1].upper() + rest[1:]


class Captioner:
    def __init__(self, config: CaptionsConfig) -> None:
        self._config = config
        self._key = os.environ.get(config.caption_key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("The API key holds characters that cannot be sent.", "Set its variable again.")
        self._client = openai.OpenAI(
            base_url=config.caption_url,
            api_key=self._key or "none",  # or the client would send OPENAI_API_KEY to a server that it is not meant for
            timeout=config.caption_timeout,
            max_retries=config.caption_retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),  # frames go nowhere else
        )

    def _describe(self, error: Exception) -> str:
        """Servers quote the key that they refuse."""
        text = str(error).replace(self._key, "[the key]") if self._key else str(error)
        return printable(text[:300]).rstrip(".")

    def _ask(self, pictures: Sequence[Path]) -> str:
        config = self._config
        addresses = (f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}" for path in pictures)
        content: list[Any] = [{"type": "image_url", "image_url": {"url": address}} for address in addresses]
        try:
            reply = self._client.chat.completions.create(
                model=str(config.caption_model),
                messages=[{"role": "user", "content": [*content, {"type": "text", "text": config.caption_prompt}]}],
                max_tokens=_MAX_TOKENS,
                temperature=0,
            )
            choice = reply.choices[0] if reply.choices else None
            text = tidy(choice.message.content or "") if choice else ""
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise UserError(
                f"{config.caption_url} refuses the request ({self._describe(error)}).",
                "Check caption_model, that caption_url ends in /v1, and the variable that caption_key_variable names.",
            ) from None
        except (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError) as error:
            raise NoService(self._describe(error)) from None
        except openai.OpenAIError as error:
            raise NoCaption(self._describe(error)) from None
        except (AttributeError, TypeError, ValueError, LookupError):  # the client does not check a reply's form
            raise NoCaption("the reply is not a chat completion") from None
        if len(text) > _LONGEST or (choice and choice.finish_reason == "length"):
            raise NoCaption("the reply is too long; ask for less in caption_prompt")
        return text

    def _caption(self, clip: Clip) -> str | NoCaption:
        config = self._config
        pictures = clip.pictures(config.caption_frames)
        if not pictures:
            return NoCaption("the clip is too short to have a stored frame")
        question = value_digest([config.caption_model, config.caption_prompt, [path.name for path in pictures]])
        stored = clip.folder / f"{question[:24]}.txt"
        if stored.exists():
            return stored.read_text(encoding="utf-8")
        try:
            for _ in range(1 + config.caption_retries):
                if text := self._ask(pictures):
                    write_text(stored, text)
                    return text
        except NoCaption as failure:
            return failure
        return NoCaption("the reply is empty")

    def captions(self, clips: Sequence[Clip]) -> Iterator[str | NoCaption]:
        """One for each clip, or fewer if the server stays away. Each is stored, and never asked for again."""
        failures, at_once = 0, self._config.caption_requests
        threads = ThreadPoolExecutor(at_once, "caption")
        try:
            replies = in_order(clips, lambda clip: threads.submit(self._caption, clip), 2 * at_once)
            for _, reply in tqdm(replies, "Captioning", len(clips), unit="clip", disable=None):
                failures = failures + 1 if isinstance(reply, NoService) else 0
                yield reply
                if failures == MAX_FAILURES_IN_A_ROW:
                    return
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            self._client.close()
