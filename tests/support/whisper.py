"""A small seeded Whisper, with special tokens in the order of the real one's, and its reference."""

import torch
import transformers

from support.random_checkpoint import (
    byte_level_tokenizer,
    hub_shapes,
    save_tokenizer,
    save_weights,
    write_json,
)

LANGUAGES = ["en", "de", "fr", "ja"]
NAMES = [
    *("endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
]
HEADER = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
ALIGNMENT_HEADS = [[1, 2], [0, 1], [1, 0]]
SUPPRESSED, SUPPRESSED_FIRST = range(0, 250, 2), range(1, 200, 2)


def save_whisper(folder, seconds=30, **changes):
    tokenizer, positions = byte_level_tokenizer([]), 50 * seconds
    tokenizer.add_special_tokens([f"<|{name}|>" for name in NAMES])
    tokenizer.add_tokens([f"<|{n / 50:.2f}|>" for n in range(positions + 1)])
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in NAMES}
    save_tokenizer(folder, tokenizer, eos_token="<|endoftext|>", tokenizer_class="WhisperTokenizer")
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    config = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "vocab_size": tokenizer.get_vocab_size(),
        "num_mel_bins": 80,
        "d_model": 60,
        "encoder_layers": 2,
        "encoder_attention_heads": 5,
        "encoder_ffn_dim": 75,
        "decoder_layers": 2,
        "decoder_attention_heads": 3,
        "decoder_ffn_dim": 107,
        "max_source_positions": positions,
        "max_target_positions": min(positions, 448),
    }
    generation = {
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": ids[code] for code in LANGUAGES},
        "task_to_id": {task: ids[task] for task in ("translate", "transcribe")},
        "no_timestamps_token_id": ids["notimestamps"],
        "max_initial_timestamp_index": 10,
        "suppress_tokens": [*SUPPRESSED, *range(ids["startoftranscript"], ids["notimestamps"])],
        "begin_suppress_tokens": [*SUPPRESSED_FIRST, ids["endoftext"]],
        "alignment_heads": ALIGNMENT_HEADS,
    }
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": seconds}
    write_json(folder / "config.json", config | ends | changes)
    write_json(folder / "generation_config.json", generation | ends)
    write_json(folder / "preprocessor_config.json", features)
    shapes = dict(hub_shapes(folder))
    if changes.get("tie_word_embeddings", True):
        del shapes["proj_out.weight"]
    save_weights(folder, shapes, torch.float16)
    return folder


def with_audio(samples, text=HEADER):
    return {"prompt": text, "multi_modal_data": {"audio": (samples, 16_000)}}


class Reference:
    def __init__(self, folder, dtype=torch.float32):
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager"
        )
        self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)

    def features(self, samples):
        features = self._extractor(samples, sampling_rate=16_000, return_tensors="pt")
        return features.input_features.to(self.model.dtype)

    @torch.no_grad()
    def run(self, samples, output, **keywords):
        """Is fed an output's prompt, and all but the last token of its answer."""
        ids = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]])
        return self.model(self.features(samples), decoder_input_ids=ids, **keywords)

    def logprobs(self, samples, output):
        return self.run(samples, output).logits[0].float().log_softmax(-1).numpy()
