"""How Whisper is asked to transcribe."""

from collections.abc import Sequence

from foveal.errors import InputError
from foveal.models.files import ModelFiles
from foveal.models.speech_recipe import SpeechRecipe

FRAME_SECONDS = 0.02  # Two frames of the spectrogram make one position of the encoder.


def read_recipe(files: ModelFiles) -> SpeechRecipe:
    """The prompt ends before the language, so one request both detects it and transcribes."""
    config, tokenizer = files.config, files.tokenizer

    def id_of(token: str) -> int:
        return tokenizer.encode(token, add_special_tokens=False)[0]

    # The languages lie between the start and the tasks, though an English model uses neither.
    between = range(id_of("<|startoftranscript|>") + 1, id_of("<|translate|>"))
    is_multilingual = files.generation.get("is_multilingual", id_of("<|endoftext|>") != 50256)
    tokens = tokenizer.convert_ids_to_tokens(between) if is_multilingual else ["<|en|>"]
    languages = {token.strip("<|>"): token for token in tokens}
    language_ids = dict(zip(languages, between, strict=False))
    tasks, no_timestamps = (id_of("<|transcribe|>"), between.stop), id_of("<|notimestamps|>")
    most_hinted = config.size("max_target_positions", 448) // 2 - 1  # As it was trained.

    def prompt(language: str | None, translates: bool, hint: str) -> str:
        if (count := len(tokenizer.encode(f" {hint}", add_special_tokens=False))) > most_hinted:
            raise InputError(f"the prompt has {count} tokens, and Whisper takes {most_hinted}")
        return f"<|startofprev|> {hint}" * bool(hint) + "<|startoftranscript|>"

    def opening(spoken: Sequence[str], translates: bool) -> list[list[int]]:
        header = [[language_ids[code] for code in spoken], [tasks[translates]]]
        return [*header * is_multilingual, [no_timestamps]]

    return SpeechRecipe(
        prompt,
        languages,
        text_token="<|notimestamps|>",
        # Turbo and the distilled models have shallow decoders, trained only to transcribe.
        translates=is_multilingual
        and config.count("decoder_layers", 4) >= config.count("encoder_layers", 4),
        window_seconds=config.size("max_source_positions", 1500) * FRAME_SECONDS,
        frame_seconds=FRAME_SECONDS,
        no_speech_token=tokenizer.convert_ids_to_tokens(no_timestamps - 1),  # It has two names.
        opening=opening,
    )
