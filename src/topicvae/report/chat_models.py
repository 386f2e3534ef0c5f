"""Chat completion by a local model or an OpenAI-compatible server."""

__lazy_modules__ = ["huggingface_hub", "huggingface_hub.errors"]

import logging
import os
from http import HTTPStatus
from time import sleep
from typing import Any

import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError, InferenceTimeoutError
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..errors import InputError, LanguageModelError, ModelFolderError
from ..hub.repository import resolve_model_directory

logger = logging.getLogger(__name__)

DEFAULT_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
API_KEY_VARIABLE = "TOPICVAE_API_KEY"
MAX_LOCAL_TOKENS = 64
MAX_SERVER_TOKENS = 1024  # a server's model may reason before it replies
MAX_ATTEMPT_COUNT = 4
MAX_RETRY_DELAY = 60.0  # in seconds
MAX_ERROR_LENGTH = 300
_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600))
_FILE_PATTERNS = ("*config.json", "model*.safetensors*", "tokenizer*", "*tokens*.json", "chat_template.*")

type Messages = list[dict[str, str]]


class LocalChatModel:
    """A chat model in this process, loaded without running its code or reading a pickle.

    Args:
        source: A directory, `org/name` or `org/name@revision`.
        device: The device on which it runs.

    Raises:
        ModelFolderError: If the model does not exist or is no chat model.
    """

    def __init__(self, source: str | os.PathLike[str], device: torch.device) -> None:
        remedy = f"Use a chat model with safetensors weights, such as {DEFAULT_LANGUAGE_MODEL}."
        try:
            directory = resolve_model_directory(source, _FILE_PATTERNS)
        except ModelFolderError as error:
            raise ModelFolderError(
                f"The language model is missing. {error.cause}", error.remedy if error.__cause__ else remedy
            ) from error
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            if not self.tokenizer.chat_template:
                raise ValueError("it has no chat template")
            # Most CPUs have no fast half-precision arithmetic.
            self.model = AutoModelForCausalLM.from_pretrained(
                directory,
                dtype=torch.float32 if device.type == "cpu" else "auto",
                device_map=device,
                use_safetensors=True,
                trust_remote_code=False,
            )
        except Exception as error:  # the exception types depend on the architecture
            raise ModelFolderError(f"{source} cannot be used as a chat model: {_summarize(error)}.", remedy) from error

    def complete_chat(self, messages: Messages) -> str:
        """Return the greedy reply to `messages`."""
        try:
            inputs = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
            ).to(self.model.device)
            token_ids = self.model.generate(**inputs, max_new_tokens=MAX_LOCAL_TOKENS, do_sample=False)
        except (IndexError, RuntimeError, ValueError) as error:  # the context is too short, or memory is
            raise LanguageModelError(f"The language model failed: {_summarize(error)}.", "Use another one.") from error
        return str(self.tokenizer.decode(token_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


class ChatServer:
    """The client of an OpenAI-compatible server. Its only credential is the value of `API_KEY_VARIABLE`.

    Args:
        base_url: The server's URL, such as `http://localhost:8000/v1`.
        model_name: The server's name for its model, if it requires one.
        timeout: The number of seconds to wait for each response.

    Raises:
        InputError: If `base_url` is not an HTTP URL.
    """

    def __init__(self, base_url: str, model_name: str | None, timeout: float) -> None:
        # The client would take any other string for the id of a model that Hugging Face hosts.
        if not (isinstance(base_url, str) and base_url.startswith(("http://", "https://"))):
            raise InputError(
                f"{base_url!r} is not an HTTP URL.",
                "Set {base_url} to a URL such as http://localhost:8000/v1.",
                base_url="`base_url`",
            )
        self.api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        # Without a key, the client would send the user's Hugging Face token.
        self.client = InferenceClient(base_url=base_url, api_key=self.api_key or "none", timeout=timeout)
        self.model_name = model_name

    def complete_chat(self, messages: Messages) -> str:
        """Return the reply to `messages`, which is empty if the response is malformed.

        Raises:
            LanguageModelError: If the server refuses the request, or a transient failure persists.
        """
        for attempt in range(1, MAX_ATTEMPT_COUNT + 1):
            delay = 2.0**attempt / 2
            try:
                response = self.client.chat_completion(
                    messages, model=self.model_name, max_tokens=MAX_SERVER_TOKENS, temperature=0
                )
                content = response.choices[0].message.content
                return content if isinstance(content, str) else ""
            except HfHubHTTPError as error:
                failure = f"status {error.response.status_code}, {_summarize(error.response.text)}"
                if error.response.status_code not in _TRANSIENT_STATUSES:
                    break
                if (retry_after := error.response.headers.get("Retry-After", "")).isdecimal():
                    delay = min(float(retry_after), MAX_RETRY_DELAY)
            except InferenceTimeoutError:
                failure = f"no response in {self.client.timeout:g} seconds"
            except (AttributeError, LookupError, TypeError, ValueError):
                return ""
            except Exception as error:  # huggingface_hub also raises the exceptions of its HTTP library
                failure = _summarize(error)
            if attempt < MAX_ATTEMPT_COUNT:
                logger.info("Retrying in %g seconds.", delay)
                sleep(delay)
        raise LanguageModelError(
            f"The request to the server failed: {failure.replace(self.api_key or '[key]', '[key]')}.",
            f"Check {{base_url}}, {{language_model}}, {{timeout}} and the key in {API_KEY_VARIABLE}.",
            base_url="`base_url`",
            language_model="`language_model`",
            timeout="`timeout`",
        )


def _summarize(error: object) -> str:
    """Return the beginning of a message as one printable line."""
    return "".join(filter(str.isprintable, " ".join(str(error).split())))[:MAX_ERROR_LENGTH].rstrip(".")
