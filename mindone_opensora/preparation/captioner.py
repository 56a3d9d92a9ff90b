"""Asks a vision model for captions, at the address that the user has named."""

import asyncio
import base64
import os
from collections import deque
from collections.abc import Generator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import openai
from tqdm import tqdm

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import value_digest, write_text
from mindone_opensora.config.preparation import CaptionsConfig
from mindone_opensora.data.text_files import printable
from mindone_opensora.preparation.analysis import reply_file
from mindone_opensora.preparation.clips import Clip
from mindone_opensora.preparation.replies import objection, tidy

MAX_FAILURES_IN_A_ROW = 10
_FINISHED = (None, "", "stop", "eos", "eos_token", "stop_sequence", "end_turn")  # as various servers say it


class NoCaption(Exception):
    """The model gave none for this clip. The next may fare better."""


class NoService(NoCaption):
    """The server is away, overloaded or broken."""


class TooSlow(NoService):
    """The reply had not ended in time."""


class Unusable(NoCaption):
    """The model replied with something else than a caption."""


class Refused(NoCaption):
    """The server does not take this request."""


class Captioner:
    def __init__(self, config: CaptionsConfig) -> None:
        self._config, self._wants_json = config, "json" in config.caption_prompt.lower()
        self._key = os.environ.get(config.caption_key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("The API key holds characters that cannot be sent.", "Set its variable again.")
        self._client = openai.AsyncOpenAI(  # whose requests can be ended at any point
            base_url=config.caption_url,
            api_key=self._key or "none",  # or the client would send OPENAI_API_KEY to a server that it is not meant for
            timeout=None,  # it would hold for each read, and not for the whole reply
            max_retries=config.caption_retries,
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),  # frames go nowhere else
        )
        self._turns = asyncio.Semaphore(config.caption_requests)

    def _describe(self, error: Exception) -> str:
        """Servers quote the key that they refuse."""
        text = str(error).replace(self._key, "[the key]") if self._key else str(error)
        return printable(text[:300]).rstrip(".")

    async def _ask(self, pictures: Sequence[Path]) -> str:
        config = self._config
        addresses = (f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}" for path in pictures)
        content: list[Any] = [{"type": "image_url", "image_url": {"url": address}} for address in addresses]
        try:
            request = self._client.chat.completions.create(
                model=str(config.caption_model),
                messages=[{"role": "user", "content": [*content, {"type": "text", "text": config.caption_prompt}]}],
                max_tokens=config.caption_max_tokens,
                temperature=0,
            )
            reply = await asyncio.wait_for(request, config.caption_timeout)
            choice = reply.choices[0] if reply.choices else None
            text = tidy(choice.message.content or "") if choice else ""
        except asyncio.TimeoutError:
            raise TooSlow(f"no whole reply came within the caption_timeout of {config.caption_timeout:g} s") from None
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise UserError(
                f"{config.caption_url} refuses the request ({self._describe(error)}).",
                "Check caption_model, that caption_url ends in /v1, and the variable that caption_key_variable names.",
            ) from None
        except (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError) as error:
            raise NoService(self._describe(error)) from None
        except openai.OpenAIError as error:
            is_refusal = isinstance(error, openai.APIStatusError) and error.status_code >= 400
            raise (Refused if is_refusal else NoCaption)(self._describe(error)) from None
        except (AttributeError, TypeError, ValueError, LookupError):  # the client does not check a reply's form
            raise NoCaption("the reply is not a chat completion") from None
        if choice and choice.finish_reason == "length":
            raise Unusable(
                f"the reply was cut off within {config.caption_max_tokens} tokens; raise caption_max_tokens, which a "
                "reasoning model also spends on its thoughts, or ask for less in caption_prompt"
            )
        if choice and choice.finish_reason not in _FINISHED:
            raise Unusable(f"the server ended the reply with the reason {printable(str(choice.finish_reason)[:40])}")
        if why := objection(text, self._wants_json):
            raise Unusable(why)
        return text

    async def _refuses(self, pictures: Sequence[Path]) -> bool:
        try:
            await self._ask(pictures)
        except NoCaption as failure:
            return isinstance(failure, Refused)
        return False

    async def _check_count(self, pictures: Sequence[Path], refusal: Refused) -> None:
        """Servers word their limit on images in many ways. Copies of one picture tell it from a refused content."""
        first, count = [pictures[0]], len(pictures)
        if count > 1 and await self._refuses(first * count) and not await self._refuses(first):
            most = count - 1
            while most > 1 and await self._refuses(first * most):
                most -= 1
            raise UserError(
                f"{self._config.caption_url} takes {most} image(s) in a request, and refuses {count} ({refusal}).",
                f"Pass --caption_frames {most}, or raise the server's limit, such as vLLM's --limit-mm-per-prompt.",
            )

    async def _caption(self, clip: Clip) -> str | NoCaption:
        config = self._config
        pictures = clip.pictures(config.caption_frames)
        if not pictures:
            return NoCaption("the clip is too short to have a stored frame")
        question = value_digest([config.caption_model, config.caption_prompt, [path.name for path in pictures]])
        stored = reply_file(clip.folder.parent, clip.footage, question)
        if stored.exists() and not objection(text := stored.read_text(encoding="utf-8"), self._wants_json):
            return text
        failure = NoCaption("the reply is empty, but for any thoughts")
        async with self._turns:
            for _ in range(1 + config.caption_retries):
                try:
                    if text := await self._ask(pictures):
                        write_text(stored, text)
                        return text
                except TooSlow as error:
                    failure = error
                except NoCaption as error:
                    if isinstance(error, Refused):
                        await self._check_count(pictures, error)
                    return error
        return failure

    async def _close(self, tasks: Sequence[asyncio.Task]) -> None:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.close()

    def captions(self, clips: Sequence[Clip]) -> Generator[str | NoCaption, None, None]:
        """One for each clip, or fewer if the server stays away. Each is stored, and never asked for again."""
        failures, lasting, has_worked = 0, 0, False
        loop = asyncio.new_event_loop()
        tasks = (loop.create_task(self._caption(clip)) for clip in clips)
        pending = deque(islice(tasks, 2 * self._config.caption_requests))
        try:
            for _ in tqdm(clips, "Captioning", unit="clip", disable=None):
                reply = loop.run_until_complete(pending[0])
                pending.popleft()
                pending.extend(islice(tasks, 1))
                failures = failures + 1 if isinstance(reply, NoService) else 0
                lasting += isinstance(reply, Refused | Unusable)
                has_worked |= isinstance(reply, str)
                if lasting == MAX_FAILURES_IN_A_ROW and not has_worked:
                    raise UserError(
                        f"The model gave no caption for the first {lasting} clips: {reply}.",
                        "Change the settings or the server. The rest were not sent, and the analysis is kept.",
                    )
                yield reply
                if failures == MAX_FAILURES_IN_A_ROW:
                    return
        finally:
            loop.run_until_complete(self._close(pending))
            loop.close()
