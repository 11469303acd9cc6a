"""A folder's tokenizer and chat template, read as transformers reads them."""

from __future__ import annotations

import datetime
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from vendor_layers.errors import CheckpointError, UsageError
from vendor_layers.models.hub import library, optional_json

_SPECIAL = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_CONTEXT = 8  # tokens of the prompt, which decide whether the answer begins with a space


class Tokenizer:
    """The `tokenizer.json` of a model's folder, without any truncation or padding saved in it.

    Attributes:
        backend: The `tokenizers.Tokenizer`, for offsets and batches.
        special_tokens: Their texts, under names such as `eos_token`.
        chat_template: Its Jinja source, or None.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = folder = Path(folder)
        tokenizers, path = library("tokenizers"), folder / "tokenizer.json"
        if not path.is_file():
            raise CheckpointError(
                f"{folder} has no tokenizer.json. transformers writes one from other formats, with "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        text = _text(path)
        try:
            self.backend = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # it raises no narrower kind
            raise CheckpointError(f"{path} is not a tokenizer: {error}.") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        config = optional_json(folder / "tokenizer_config.json")
        named = config
        if "added_tokens_decoder" not in config:  # the older way to save them
            named = config | optional_json(folder / "special_tokens_map.json")
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, Mapping) else token
            for name in (f"{kind}_token" for kind in _SPECIAL)
            if (token := named.get(name))
        }
        self.chat_template = _template_in(folder, config)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Leave the special tokens out for the result of `render_chat`, which has its own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"The text is not UTF-8, at character {error.start + 1}.") from error
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The text of these ids."""
        return self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def stream(self, prompt: Sequence[int] = ()) -> Callable[[int | None], str]:
        """A function from each id after `prompt` to the text that it adds, and then from None.

        It holds back the bytes of an unfinished character, until None says that no more will come.
        """
        ids = list(prompt[-_CONTEXT:])
        done = self.decode(ids)

        def step(token: int | None) -> str:
            nonlocal done
            ids.extend(() if token is None else [token])
            text = self.decode(ids)
            if token is not None and text.endswith("\N{REPLACEMENT CHARACTER}"):
                return ""
            new, done = text[len(done) :], text
            return new

        return step

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """The text of a conversation. The template runs in Jinja's sandbox.

        Args:
            messages: Each with a `role` and a `content`.
            add_generation_prompt: End with the start of the assistant's turn.
            variables: Others that the template reads, such as `tools`.
        """
        if self.chat_template is None:
            raise UsageError(
                f"{self._folder} has no chat template. Use the model's instruction-tuned form, or "
                "put a chat_template.jinja there."
            )
        jinja = library("jinja2")
        given = {**self.special_tokens, "tools": None, "documents": None, **variables}
        try:
            template = _compiled(self.chat_template)
            return template.render(
                given, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except (jinja.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"The chat template of {self._folder} failed: {error}") from error


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error


def _template_in(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return _text(path)
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return (template.get("default") if isinstance(template, Mapping) else template) or None


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    jinja, extensions = library("jinja2"), library("jinja2.ext")

    class Generation(extensions.Extension):  # type: ignore[name-defined]
        """Some templates mark the assistant's text with this block, which adds nothing to it."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja.nodes.Scope(parser.parse_statements(["name:endgeneration"], True))

    def refuse(message: str) -> NoReturn:
        raise jinja.TemplateError(message)

    environment = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, extensions.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(
        json.dumps, ensure_ascii=False
    )  # not for HTML
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)
