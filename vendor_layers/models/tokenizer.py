"""A folder's tokenizer and chat template, read as transformers reads them."""

from __future__ import annotations

import datetime
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from vendor_layers.errors import CheckpointError, UsageError, VendorLayersError
from vendor_layers.models.hub import library, optional_json

_SPECIAL = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_CONTEXT = 8  # tokens of the prompt, which decide whether the answer begins with a space
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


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
        try:
            self._configure(optional_json(path := folder / "tokenizer_config.json"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if isinstance(error, VendorLayersError):
                raise
            raise CheckpointError(f"{path} has a value of the wrong kind: {error!r}.") from error

    def _configure(self, config: dict[str, Any]) -> None:
        folder = self._folder
        self._add_listed_tokens(config)
        self._follow_llamas_class(config)
        named = config
        if "added_tokens_decoder" not in config:  # the older way to save them
            named = config | optional_json(folder / "special_tokens_map.json")
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, Mapping) else token
            for name in (f"{kind}_token" for kind in _SPECIAL)
            if (token := named.get(name))
        }
        templates = _templates_in(folder, config)
        self.chat_template: str | None = templates.get("default") or None
        self._tools_template: str | None = templates.get("tool_use")

    def _add_listed_tokens(self, config: Mapping[str, Any]) -> None:
        """Some folders have tokens in `tokenizer_config.json` that `tokenizer.json` lacks."""
        listed = config.get("added_tokens_decoder") or {}
        for number in sorted(listed, key=int):
            fields = {key: value for key, value in listed[number].items() if key != "__type"}
            self.backend.add_tokens([library("tokenizers").AddedToken(**fields)])

    def _follow_llamas_class(self, config: Mapping[str, Any]) -> None:
        """Files from Llama 2's time put a space after each special token. transformers does not."""
        if (
            config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
            and getattr(self.backend.model, "byte_fallback", False)
            and optional_json(self._folder / "config.json").get("model_type") == "llama"
        ):
            where = "always" if config.get("legacy") else "first"
            where = "never" if config.get("add_prefix_space") is False else where
            spaces = library("tokenizers").pre_tokenizers.Metaspace("▁", where, split=False)
            self.backend.normalizer, self.backend.pre_tokenizer = None, spaces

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
        start = max(len(prompt) - _CONTEXT, 0)
        # A run of byte tokens that begins within a character is spoilt up to its end.
        while (done := self.decode(prompt[start:])).startswith(_UNFINISHED) and start:
            start -= 1
        ids = list(prompt[start:])

        def step(token: int | None) -> str:
            nonlocal done
            ids.extend(() if token is None else [token])
            text = self.decode(ids)
            if token is not None and text.endswith(_UNFINISHED):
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
        has_tools = variables.get("tools") is not None
        if (source := (has_tools and self._tools_template) or self.chat_template) is None:
            raise UsageError(
                f"{self._folder} has no chat template. Use the model's instruction-tuned form, or "
                "put a chat_template.jinja there."
            )
        jinja = library("jinja2")
        given = {**self.special_tokens, "tools": None, "documents": None, **variables}
        try:
            template = _compiled(source)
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


def _templates_in(folder: Path, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """By name. Any files replace all those of `tokenizer_config.json`."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").is_file():
        paths["default"] = path
    if paths:
        return {name: _text(path) for name, path in paths.items()}
    if isinstance(stored := config.get("chat_template"), list):
        return {entry["name"]: entry["template"] for entry in stored}
    return stored if isinstance(stored, Mapping) else {"default": stored}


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
    # Jinja's own escapes for HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)
