"""Asks a model to read a sheet, and turns its answer into elements."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate
from typing import Any

from foveal.errors import InputError
from foveal.models.ocr_recipe import TRANSCRIPTION, OcrRecipe
from foveal.ocr.boxes import WHOLE
from foveal.ocr.doclang import read_doclang
from foveal.ocr.doctags import read_doctags
from foveal.ocr.elements import Element
from foveal.ocr.sheets import Sheet, Tiling
from foveal.prompts.multimodal.media import PromptMedia
from foveal.protocols.bodies import ChatBody
from foveal.protocols.chat_completions.chat import Chat
from foveal.protocols.served import ServedModel
from foveal.serving.tasks import Tasks

MAX_TOKENS = 8192
# A loop is 192 tokens or more that only repeat. A row of dots or of empty cells is shorter.
LOOP = {"min_pattern_size": 16, "max_pattern_size": 128, "min_count": 12}
OTHER_SAMPLING = {"temperature": 0.5, "top_p": 0.95, "repetition_penalty": 1.05}
CUTS = {
    "length": "its answer was cut off by --max-tokens or the context",
    "repetition": "the model began to repeat itself",
}
MOST_TILES = 4  # Along a side, as the model was trained.
UNSURE = math.log(0.5)
FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.S)
REPEATS = re.compile(r"(.{1,2000}?)\1{3,}", re.S)
READERS = {"doctags": read_doctags, "doclang": read_doclang}
DOCLANG_PICTURE = '<picture><label value="'  # This is one token.


class Rules(Enum):
    """The DocTags that an answer must not have.

    On a later try, DocLang must have no picture, and any other model samples.
    """

    # granite-docling may close a table right after its box. Where it cannot, it reads the cells.
    FIRST = ("></otsl>",)
    # It may also give a table nothing but a caption, and take text for a picture.
    ONLY_TEXT = (*FIRST, "><caption>", "<picture>", "<chart>")
    # It tends to skip a cell that begins with `<`.
    FULL_CELLS = (*ONLY_TEXT, "<ecel>")


@dataclass
class Answer:
    text: str
    cut: str | None = None  # Why it has no end.
    unsure: Sequence[int] = ()  # The offsets of the tokens that the model gave under even odds.
    usage: dict[str, int] = field(default_factory=dict)

    def elements(self, recipe: OcrRecipe, sheet: Sheet | None = None) -> list[Element]:
        """A loop is cut after its first turn. Markdown comes in blocks, with no boxes."""
        text = self.text
        if self.cut and (loop := REPEATS.match(text[::-1])):
            text = text[: len(text) - loop.end() + len(loop[1])]
        if recipe.output == "markdown":
            doubt = self._doubt(0, len(text))
            # General models like to put the whole page in a block of code.
            text = (fenced[1] if (fenced := FENCED.fullmatch(text.strip())) else text).strip()
            blocks = [Element("markdown", None, block, doubt=doubt) for block in text.split("\n\n")]
            blocks[-1].fault = self.cut
            return blocks if text else []
        elements = READERS[recipe.output](text, self._doubt, self.cut)
        if sheet:
            for each in elements:
                each.box = each.box and each.box.placed_in(sheet.frame).common(WHOLE)
        return elements

    def _doubt(self, start: int, stop: int) -> float:
        count = bisect_left(self.unsure, stop) - bisect_left(self.unsure, start)
        return count / max(len(re.findall(r"\w+", self.text[start:stop])), 1)


class Model:
    """A served model, with the settings that every page is read with."""

    def __init__(self, served: ServedModel, tasks: Tasks, fields: dict[str, Any]) -> None:
        """`fields` are those of a chat's body, and a `prompt` in the place of the model's own."""
        self._served, self._tasks = served, tasks
        media, builder = served.client.prompts.media, served.client.builder
        self.recipe = recipe_of(builder.ocr_recipe, media and media.processor)
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._prompt = self._fields.pop("prompt", self.recipe.prompt)
        self.tiling = _tiling(media) if media and self.recipe.output == "doctags" else None

    def read(
        self, sheet: Sheet, most_tokens: int, prediction: str = "", rules: Rules = Rules.FIRST
    ) -> Answer:
        fields: dict[str, Any] = {"temperature": 0, "seed": 0, **self._fields}
        asked = fields.get("max_tokens", MAX_TOKENS)
        # A model that thinks first needs tokens that the page does not show.
        thinks = self._served.client.builder.rules.grammars.thinking
        fields["max_tokens"] = asked if thinks else min(asked, most_tokens)
        fields |= {"logprobs": True, "repetition_detection": LOOP, "messages": []}
        if self.recipe.keeps_special_tokens:
            fields["skip_special_tokens"] = False
        if self.recipe.output == "doctags":
            fields["bad_words"] = [*rules.value]
        elif rules is not Rules.FIRST:
            is_doclang = self.recipe.output == "doclang"
            fields |= {"bad_words": [DOCLANG_PICTURE]} if is_doclang else OTHER_SAMPLING
        if self.tiling:
            size = {"width": sheet.image.width, "height": sheet.image.height}
            fields["mm_processor_kwargs"] = {"size": size}
        if prediction:
            fields["prediction"] = {"type": "content", "content": prediction}
        body = ChatBody.of(fields)
        text = [{"type": "text", "text": self._prompt}] if self._prompt else []
        content = [{"type": "image", "image": sheet.image}, *text]
        body.messages = [{"role": "user", "content": content}]
        chat = Chat(self._served, body, None)
        reply = chat.reply(self._tasks.ask(chat.submissions()))
        [choice] = reply["choices"]
        answer = choice["message"]["content"] or ""
        cut = CUTS.get(choice["finish_reason"])
        if choice["finish_reason"] == "length" and fields["max_tokens"] < asked:
            cut = "the model wrote more than the page holds"
        usage = {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens")}
        return Answer(answer, cut, _unsure(answer, choice["logprobs"]["content"]), usage)


def recipe_of(own: OcrRecipe | None, processor: Any) -> OcrRecipe:
    if not processor or "image" not in processor.placeholders:
        raise InputError("this model takes no images, so it cannot read a page")
    return own or TRANSCRIPTION


def _tiling(media: PromptMedia) -> Tiling | None:
    """The largest image has a square of tiles and an overview. Other settings are left to act."""
    views = media.costliest()[0][0].views
    count = math.isqrt(len(views) - 1)
    is_usual = len(views) == count**2 + 1 and 1 < count <= MOST_TILES
    return Tiling(views[0].values.shape[-2], count) if is_usual else None


def _unsure(answer: str, tokens: list[dict[str, Any]]) -> list[int]:
    """Only letters and digits count, since spaces, quotes and tags can often go either way."""
    pieces, encoded = (
        [bytes(token["bytes"] or ()) for token in tokens],
        answer.encode(errors="replace"),
    )
    skipped = max(b"".join(pieces).rfind(encoded[:200]), 0)  # A thought may come first.
    starts = accumulate(map(len, pieces), initial=-skipped)
    return [
        len(encoded[:start].decode(errors="ignore"))
        for token, piece, start in zip(tokens, pieces, starts, strict=False)
        if start >= 0 and token["logprob"] < UNSURE and re.match(rb"\s*[\w\x80-\xff]", piece)
    ]
