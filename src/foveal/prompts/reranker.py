"""Prompts for a decoder that scores a pair of texts, which it reads as one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from foveal.errors import InputError, ModelError
from foveal.prompts.length import require_bounded
from foveal.prompts.pooling import PoolingPrompts, longest_first
from foveal.prompts.processor import Prompt
from foveal.prompts.template import RERANK, ChatTemplate
from foveal.utils import checks
from foveal.utils.notices import warn_once

OPEN, CLOSE = "<|im_start|>", "<|im_end|>"
QUERY, DOCUMENT, INSTRUCTION = "7150928364", "2948106573", "6039471825"  # Probes.
Join = Callable[[str, str], str]


class RerankerPrompts(PoolingPrompts):
    """The template gets messages with the roles query and document. With no template for those,
    the two texts are joined as they are, as in vLLM and sentence-transformers."""

    _template: ChatTemplate | None = None

    def choose_template(self, is_required: bool) -> None:
        """Many rerankers keep the chat template of their base model, which drops both roles."""
        own = self.tokenizer
        for source in filter(None, (own.chat_template, own.templates.get(RERANK))):
            self._template = own.template(source)
            if self._shows(QUERY, DOCUMENT):
                return
            if is_required:
                raise ModelError("a reranker's chat template needs the roles query and document")
        self._template = None

    def require_cut(self, keep: int) -> None:
        if keep != -1:
            least = len(self._ids(self._joined(self.pooling.prompt, "", ""))) + 2
            checks.integer("truncate_prompt_tokens", keep, least, self._max_length)

    def require_instruction(self, instruction: str) -> None:
        require_bounded(instruction)
        if not self._shows(INSTRUCTION):
            raise InputError("this model's chat template has no place for an instruction")

    def from_texts(
        self,
        query: str,
        document: str,
        limits: tuple[int, int],
        instruction: str,
        tokenization_kwargs: Mapping[str, Any] | None,
        cache_salt: str,
    ) -> Prompt:
        """`limits` are the most tokens of each text, or 0. A cut spares the template."""
        query, document = (checks.string("a query or a document", t) for t in (query, document))
        add_special_tokens, keep = self._tokenization(tokenization_kwargs, add_special_tokens=True)
        checks.one_of("for a pair, add_special_tokens", add_special_tokens, [True])
        self._require_may_fit(instruction)
        join: Join = partial(self._joined, instruction or self.pooling.prompt)
        if query.startswith(OPEN) and CLOSE in document:  # As the model's card has callers do.
            if instruction:
                raise InputError(
                    "this pair has been through the template, so it has an instruction"
                )
            start, end = query.rindex(OPEN) + len(OPEN), document.rindex(CLOSE)
            opening, closing = query[:start], document[end:]
            require_bounded([opening, closing])
            query, document = query[start:], document[:end]
            join = lambda q, d: opening + self._guard.protect(q + d) + closing  # noqa: E731
        elif not self._template:
            warn_once("%s, so each pair is joined as it is", "no chat template takes a query")

        first, second = (
            self.half_of_pair(text, most, tokenization_kwargs)
            for text, most in zip((query, document), limits, strict=True)
        )
        while True:
            # Tokens merge across the joints, so the text is tokenized whole after each cut.
            ids = self._ids(join(*map(self.tokenizer.decode, (first, second))))
            if keep is None or len(ids) <= keep:
                break
            if (room := len(first) + len(second) - (len(ids) - keep)) < 1:
                raise InputError(f"{keep} tokens leave no room for a pair beside its template")
            first, second = longest_first(first, second, room)
        if len(ids) > self._max_length:
            raise self._too_long(len(ids))
        if not ids:
            raise InputError("the query and the document are both empty")
        return Prompt(None, self._checked_ids(ids), cache_salt=cache_salt)

    def _joined(self, instruction: str, query: str, document: str) -> str:
        if not self._template:
            return str(self._guard.protect(instruction + query + document))
        turns = [("system", instruction)] * bool(instruction)
        turns += [("query", query), ("document", document)]
        messages = [{"role": role, "content": self._guard.protect(text)} for role, text in turns]
        return self._template.render(messages, self.pooling.adds_generation_prompt)

    def _shows(self, *probes: str) -> bool:
        try:
            text = self._joined(INSTRUCTION * (INSTRUCTION in probes), QUERY, DOCUMENT)
        except InputError:
            return False
        return bool(self._template) and all(probe in text for probe in probes)

    def _ids(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=not self._template)
