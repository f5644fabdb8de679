"""Transcribes real speech with Whisper, beside faster-whisper and whisper.cpp.

race      speed and word errors on a long recording with pauses, and the wait for a voice note
silence   the words that are invented for silence, noise and music
times     the distance of word times from transformers'
long      the time and memory of `foveal transcribe` for many hours, against ten minutes

Foveal and whisper.cpp answer over HTTP, and faster-whisper in this process. All are warm and
greedy. The race names the language, which saves the peers a pass of the encoder, and times the
voice note without it too. It needs rapidfuzz, and for the race faster-whisper.
"""

import difflib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, repeat
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from openai import OpenAI

from benchmarks.common import recordings
from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, in_turns, row, spread, timed
from benchmarks.common.recordings import Spoken, joined, saved
from benchmarks.common.servers import LISTEN, Server, foveal_server, peak_resident, started
from foveal.media.audio import SAMPLE_RATE, all_samples, load_audio
from foveal.utils import system

THREADS = system.usable_cores()
TEN_MINUTES, NOTE_SECONDS, NOTES = 600, 10, 3
INT8 = "--quantization=w8a8", "--mm-encoder-quantization=int8"
# From a file, and its language if that is given, the seconds that it took and its text.
Engine = Callable[[Path, str | None], tuple[float, str]]

parser = new_parser(__doc__, rounds=3)
parser.add_argument("part", choices=("race", "silence", "times", "long"))
parser.add_argument("--model", default="openai/whisper-small", help="default: %(default)s")
parser.add_argument("--root", type=Path, default=Path("/"), help="where Debian's packages are")
parser.add_argument("--recording", type=Path, help="to race on instead, with a .txt beside it")
parser.add_argument("--faster-whisper", metavar="DIR", help="from ct2-transformers-converter")
parser.add_argument("--whisper-cpp", nargs=2, metavar=("SERVER", "GGML"), help="for the voice note")
parser.add_argument("--int8", action="store_true", help="also race with 8-bit weights and inputs")
parser.add_argument("--hours", type=count, default=10, help="default: %(default)s")
parser.add_argument("--spoken", type=count, default=600, help="seconds in each ten minutes of them")


def ask(server: Server, path: Path, **fields: Any) -> Any:
    with OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        transcriptions = client.audio.transcriptions
        with server.turn():
            return timed(transcriptions.create, file=path, model="", **fields)


def over_http(server: Server, path: Path, language: str | None) -> tuple[float, str]:
    seconds, reply = ask(server, path, language=language or "auto")
    return seconds, reply.text


def in_faster_whisper(folder: str) -> Engine:
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=THREADS)

    def text_of(path: Path, language: str | None) -> str:
        samples = all_samples(load_audio(path))  # Its own reader fails with PyAV 19.
        segments, _ = BatchedInferencePipeline(model).transcribe(samples, language, beam_size=1)
        return "".join(segment.text for segment in segments)

    return partial(timed, text_of)


def race(engines: dict[str, Engine], speech: Spoken, model: str, rounds: int, work: Path) -> None:
    from rapidfuzz.distance import Levenshtein
    from transformers import WhisperTokenizer

    def run(samples: Any, language: str | None, name: str, number: int) -> tuple[float, str]:
        seed = 2 * number + bool(language)
        return engines[name](saved(work / "speech.wav", [samples], seed), language)

    normalize = WhisperTokenizer.from_pretrained(model).normalize
    truth, note = normalize(speech.text).split(), speech.samples[: NOTE_SECONDS * SAMPLE_RATE]
    waits = [in_turns(partial(run, note, each), [*engines], 1 + NOTES) for each in ("en", None)]
    racers = [name for name in engines if name != "whisper.cpp"]
    results = in_turns(partial(run, speech.samples, "en"), racers, rounds)
    runs = dict(zip(racers, results, strict=True))
    print(f"{speech.seconds:.0f} s, with {len(truth)} words")
    print(heading("Engine", "Times real time", "Word errors", "A voice note (s)", "Detecting (s)"))
    for name, *notes in zip(engines, *waits, strict=True):
        results = runs.get(name, [])
        speeds = [speech.seconds / seconds for seconds, _ in results]
        errors = [Levenshtein.distance(truth, normalize(text).split()) for _, text in results]
        figures = (spread(speeds, ".1f"), spread(errors, ".0f")) if results else ("", "")
        print(row(name, *figures, *(spread([s for s, _ in own[1:]]) for own in notes)))


def silence(engines: dict[str, Engine], root: Path, work: Path) -> None:
    print(heading("Sound", "Minutes", *(f"Words from {name}" for name in engines)))
    for name, samples in recordings.without_speech(root, TEN_MINUTES).items():
        path = saved(work / "sound.wav", [samples], None)
        words = [len(engine(path, None)[1].split()) for engine in engines.values()]
        print(row(name, round(len(samples) / SAMPLE_RATE / 60), *words))


def times(server: Server, parts: list[Spoken], model: str, work: Path) -> None:
    """Foveal hears the whole recording. transformers hears it in pieces, which end in pauses."""
    from transformers import pipeline

    reference = pipeline("automatic-speech-recognition", model, dtype="float32")
    pieces: list[list[Spoken]] = []
    for part in parts:
        if not pieces or joined([*pieces[-1], part]).seconds > 30:
            pieces.append([])
        pieces[-1].append(part)
    theirs, clips = [], [*map(joined, pieces)]
    for clip, offset in zip(clips, accumulate((c.seconds for c in clips), initial=0), strict=False):
        heard = reference(clip.samples, return_timestamps="word", generate_kwargs={"num_beams": 1})
        theirs += [(w["text"].strip(), np.add(w["timestamp"], offset)) for w in heard["chunks"]]
    path = saved(work / "speech.wav", [clip.samples for clip in clips], None)
    _, reply = ask(server, path, response_format="verbose_json", timestamp_granularities=["word"])
    ours = [(word.word, (word.start, word.end)) for word in reply.words]
    matcher = difflib.SequenceMatcher(
        None, *([w for w, _ in each] for each in (ours, theirs)), False
    )
    pairs = [(a + i, b + i) for a, b, size in matcher.get_matching_blocks() for i in range(size)]
    distances = np.abs([theirs[b][1] - ours[a][1] for a, b in pairs])
    print(heading(f"{len(pairs)} of {len(theirs)} words", "Median (s)", "90th percentile (s)"))
    for name, each in zip(("Start", "End"), distances.T, strict=True):
        print(row(name, f"{median(each):.3f}", f"{np.percentile(each, 90):.3f}"))


def long(speech: Spoken, model: str, hours: int, spoken: int, work: Path) -> None:
    """Only ten minutes that are all speech fill a batch, as any long recording does."""
    print(heading("Minutes", "Spoken", "Seconds", "Times real time", "Peak memory (MiB)", "Words"))
    for pieces, kept in dict.fromkeys([(1, TEN_MINUTES), (1, spoken), (6 * hours, spoken)]):
        piece = speech.samples[: kept * SAMPLE_RATE]
        piece = np.pad(piece, (0, TEN_MINUTES * SAMPLE_RATE - len(piece)))
        path, peak = saved(work / f"{pieces}-{kept}.wav", repeat(piece, pieces)), 0
        command = [sys.executable, "-m", "foveal", "transcribe", model, path, "-o", work / "out"]
        start = time.perf_counter()
        with subprocess.Popen(command) as process:
            while process.poll() is None:
                peak = max(peak, peak_resident(process.pid))
                time.sleep(0.1)
        seconds = time.perf_counter() - start
        words = len((work / "out" / f"{path.stem}.txt").read_text().split())
        speed = pieces * TEN_MINUTES / seconds
        share = f"{kept / TEN_MINUTES:.0%}"
        print(row(10 * pieces, share, f"{seconds:.1f}", f"{speed:.0f}", peak >> 20, words))


def main(
    part: str,
    model: str,
    root: Path,
    recording: Path | None,
    faster_whisper: str | None,
    whisper_cpp: list[str] | None,
    int8: bool,
    hours: int,
    spoken: int,
    rounds: int,
) -> None:
    if recording:
        text = recording.with_suffix(".txt").read_text()
        speech = Spoken(all_samples(load_audio(recording)), text)
    else:
        speech = joined(recordings.sentences(root, TEN_MINUTES))
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if part == "long":
            return long(speech, model, hours, min(spoken, TEN_MINUTES), work)
        server = stack.enter_context(foveal_server(model))
        if part == "times":
            return times(server, recordings.sentences(root, 120), model, work)
        engines: dict[str, Engine] = {"Foveal": partial(over_http, server)}
        if int8:
            rounded = stack.enter_context(foveal_server(model, *INT8))
            engines["Foveal, int8"] = partial(over_http, rounded)
        if faster_whisper:
            engines["faster-whisper"] = in_faster_whisper(faster_whisper)
        if part == "silence":
            return silence(engines, root, work)
        if whisper_cpp:
            flags = (
                f"-t {THREADS} -l auto -bs 1 -bo 1 -nt --inference-path /v1/audio/transcriptions"
            )
            command = [whisper_cpp[0], "-m", whisper_cpp[1], *LISTEN, *flags.split()]
            engines["whisper.cpp"] = partial(over_http, stack.enter_context(started(command)))
        return race(engines, speech, model, rounds, work)
