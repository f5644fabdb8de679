"""Asks a model for the words of each window, and tries again where an answer is not sound."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Any, NamedTuple

from foveal.errors import EngineError, InputError
from foveal.lora_request import LoRARequest
from foveal.media.audio import Audio
from foveal.models.speech_recipe import SpeechRecipe
from foveal.outputs import CompletionOutput
from foveal.prompts.modalities import AUDIO
from foveal.prompts.tokenizer import Tokenizer
from foveal.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams
from foveal.serving.client import Submission
from foveal.serving.tasks import Tasks
from foveal.speech.alignment import token_starts
from foveal.speech.formats import clock
from foveal.speech.options import SpeechOptions
from foveal.speech.transcript import Passage, Word, compression_ratio, words_of
from foveal.speech.voice import SURE_VOICE, silero
from foveal.speech.windows import Cutter, Window
from foveal.utils import checks

WINDOWS_AT_ONCE = 16  # More would take memory, and a CPU would decode them little faster.
# A loop is 32 tokens or more that only repeat. Its pattern may be shorter than the smallest here.
LOOP = RepetitionDetectionParams(max_pattern_size=64, min_pattern_size=8, min_count=4)
MAX_COMPRESSION, NO_SPEECH, MIN_LOGPROB = 2.4, 0.6, -1.0  # These are OpenAI's thresholds.
TOKENS_A_SECOND = 20  # The fastest speech needs fewer, in the scripts that take the most tokens.
HALVED_SECONDS = 6  # A shorter window is not halved.
LAST_TEMPERATURE = 0.5
MARK = " [unintelligible]"


class Sender(NamedTuple):
    """Whose requests these are."""

    tasks: Tasks
    priority: int = 0
    lora: LoRARequest | None = None
    cache_salt: str = ""


class Try(NamedTuple):
    window: Window
    temperature: float
    number: int = 1


class Transcriber:
    """One request's choices, checked against a model. It keeps nothing of a recording."""

    def __init__(
        self,
        recipe: SpeechRecipe | None,
        tokenizer: Tokenizer,
        asked: SpeechOptions,
        timed_format: str | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        """`timed_format` names the format that needs word times, if one is asked for."""
        if recipe is None:
            raise InputError(
                "this model does not transcribe; openai/whisper-small is one that does"
            )
        if asked.translate and not recipe.translates:
            raise InputError("this model cannot translate")
        if timed_format and not recipe.frame_seconds:
            raise InputError(f"this model gives no times, which the format {timed_format} needs")
        self._recipe, self._tokenizer, self._asked = recipe, tokenizer, asked
        with checks.about("language"):
            spoken = _languages(recipe, asked.language)
        self._language = spoken[0] if len(spoken) == 1 else None
        with checks.about("prompt"):
            # Some added tokens, such as Whisper's times, do not count as special.
            guard = tokenizer.guard(*re.findall(r"<[^<>]{1,40}>", asked.prompt))
            hint = guard.protect(asked.prompt.strip())
            self._prompt = recipe.prompt(self._language, asked.translate, hint)
        self._no_speech_id = tokenizer.convert_tokens_to_ids(recipe.no_speech_token or "")
        self._text_id = tokenizer.convert_tokens_to_ids(recipe.text_token or "")
        most_tokens = round(TOKENS_A_SECOND * recipe.window_seconds)
        sampling = {"seed": 0, "max_tokens": most_tokens, **(sampling or {})}
        self._params = partial(
            SamplingParams,
            **sampling,
            opening=recipe.opening and recipe.opening(spoken, asked.translate),
            logprobs=None if self._no_speech_id else 0,
            logprob_token_ids=self._no_speech_id and [self._no_speech_id],
            cross_attention=bool(timed_format),
            repetition_detection=LOOP,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._params()  # A bad value fails now, even for a recording without speech.
        if asked.vad:
            silero()  # So does a missing extra.

    def cutter(self, audio: Audio) -> Cutter:
        return Cutter(audio.blocks(), self._recipe.window_seconds, keeps_all=not self._asked.vad)

    def passages(self, windows: Sequence[Window], sender: Sender) -> list[Passage]:
        """Blocks until each window is settled. One without words gives no passage."""
        tries, passages = [Try(window, self._asked.temperature) for window in windows], []
        while tries:
            outputs = sender.tasks.ask([self._submission(each, sender) for each in tries])
            answered, tries = zip(tries, outputs, strict=True), []
            for each, output in answered:
                passage = self._read(each, output.outputs[0])
                if _is_invented(passage, each.window):
                    continue
                if again := _further_tries(each, passage):
                    tries += again
                elif passage.words:
                    passages.append(passage)
        return sorted(passages, key=lambda passage: passage.start)

    def _submission(self, each: Try, sender: Sender) -> Submission:
        media = {AUDIO.name: each.window.samples.reshape(-1)}
        prompt = {
            "prompt": self._prompt,
            "multi_modal_data": media,
            "cache_salt": sender.cache_salt,
        }
        prepare = partial(sender.tasks.client.prompts.from_prompt, prompt)
        params = self._params(temperature=each.temperature)
        return Submission("", prepare, params, sender.priority, AUDIO.pool, sender.lora)

    def _read(self, each: Try, answer: CompletionOutput) -> Passage:
        if answer.finish_reason in ("abort", "error"):
            raise EngineError("the transcription was stopped")
        window, ids, rows = each.window, answer.token_ids, answer.logprobs or []
        logprobs = [row[id_].logprob for id_, row in zip(ids, rows, strict=True)]
        first = ids.index(self._text_id) + 1 if self._text_id in ids else 0
        has_ended = answer.finish_reason == "stop"
        last = len(ids) - 1 if has_ended else first + before_loop(ids[first:])
        header, special = self._tokenizer.decode(ids[:first]), self._tokenizer.all_special_ids
        named = (code for code, name in self._recipe.languages.items() if name in header)
        passage = Passage(window.start, window.end, next(named, self._language))
        passage.words = words_of(
            (id_, b"" if id_ in special else self._tokenizer.token_bytes(id_), round(logprob, 4))
            for id_, logprob in zip(ids[first:last], logprobs[first:last], strict=True)
        )
        passage.temperature = each.temperature
        passage.avg_logprob = round(fmean(logprobs[first:] or [0]), 4)
        if self._no_speech_id:
            passage.no_speech_prob = round(math.exp(rows[0][self._no_speech_id].logprob), 4)
        if answer.cross_attention is not None and passage.words:
            self._place(passage.words, window, answer.cross_attention[: last + 1], first)
        if not has_ended:
            times = " to ".join(clock(time)[:-4] for time in (window.start, window.end))
            passage.problem = f"the model repeated itself or ran on, from {times}"
            start = passage.words[-1].end if passage.words else window.start
            passage.words.append(Word(MARK, [], [], start, window.end))
        return passage

    def _place(self, words: list[Word], window: Window, scores: Any, first: int) -> None:
        """A word ends where the next token begins, even if that is its own punctuation."""
        step = self._recipe.frame_seconds or 0
        frames = token_starts(scores[:, :, : round(window.seconds / step)], first)
        starts = [*(frames * step).tolist(), window.seconds]
        places = accumulate((len(word.tokens) for word in words), initial=0)
        for word, place in zip(words, places, strict=False):
            spoken = len(word.tokens)
            while spoken > 1 and re.fullmatch(
                r"[^\w\ufffd]+", self._tokenizer.text_of(word.tokens[spoken - 1])
            ):
                spoken -= 1
            word.start, word.end = window.placed(starts[place], starts[place + spoken])


def before_loop(ids: Sequence[int]) -> int:
    """The number of tokens up to the end of a loop's first round. Without a loop it is all."""

    def repeats(period: int) -> int:
        """The number of last tokens that equal the one a period before."""
        differs = (n for n in range(len(ids) - period) if ids[-1 - n] != ids[-1 - n - period])
        return next(differs, len(ids) - period)

    runs = ((repeats(period), period) for period in range(1, len(ids) // 3 + 1))
    return len(ids) - max((run for run, period in runs if run >= 2 * period), default=0)


def _languages(recipe: SpeechRecipe, given: str | None) -> list[str]:
    """The codes of the languages that may be spoken. A region, as in en-US, plays no part."""
    if given is None or given.strip().lower() in ("", "auto"):
        return [*recipe.languages]
    codes = [*dict.fromkeys(re.split("[-_]", w.strip().lower())[0] for w in given.split(","))]
    for code in codes:
        checks.one_of("language", code, sorted(recipe.languages))
    if len(codes) > 1 and not recipe.opening:
        raise InputError("this model takes one language or none, and cannot choose among several")
    return codes


def _is_invented(passage: Passage, window: Window) -> bool:
    """One sign is enough where the detector has doubts too. Music often makes a model loop."""
    signs = passage.no_speech_prob > NO_SPEECH, passage.avg_logprob < MIN_LOGPROB
    if window.voices.max() >= SURE_VOICE:
        return all(signs)
    return any(signs) or _is_repetitive(passage)


def _is_repetitive(passage: Passage) -> bool:
    return bool(passage.problem) or compression_ratio(passage.text) > MAX_COMPRESSION


def _further_tries(each: Try, passage: Passage) -> list[Try]:
    """A doubtful window is first halved, which changes what the model hears and stays greedy."""
    if each.number == 1 and _is_repetitive(passage) and each.window.seconds >= HALVED_SECONDS:
        return [Try(half, each.temperature, 2) for half in each.window.halves()]
    if passage.problem and each.number < 3:
        return [Try(each.window, min(each.temperature + LAST_TEMPERATURE, 2), 3)]
    return []
