"""Which GGUF files of a folder or a repository make one model, going by their names."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from foveal.errors import ModelError

SUFFIX = ".gguf"
USUAL_TAG = "Q4_K_M"  # What a repository's bare name means, as in llama.cpp.
SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp[-/]", re.IGNORECASE)
TOWER_TYPES = ("bf16", "f16", "f32", "q8_0")  # In order of preference.
# The words of a file's name that tell its role or its quantization, and not its model.
NOT_NAME = re.compile(
    r"\b(mmproj|ggml|model|ud|i1|t?i?q\d\w*|b?f(p?16|32)|mxfp4\w*|gguf)\b|^mmproj_"
)
QUANTIZATION = re.compile(
    r"(?<![a-z\d])(ud-)?(t?i?q\d\w*|b?f(16|32)|mxfp4\w*)(?=[-.])", re.IGNORECASE
)


def parts_of(name: str) -> list[str]:
    """All the files of a split model, from the name of any one."""
    if not (split := SPLIT.fullmatch(name)):
        return [name]
    stem, _, count = split.groups()
    return [f"{stem}-{part:05}-of-{count}{SUFFIX}" for part in range(1, int(count) + 1)] or [name]


def models(names: Iterable[str]) -> list[str]:
    """The first file of each model, in each quantization."""
    return sorted({parts_of(n)[0] for n in names if n.endswith(SUFFIX) and not NO_MODEL.search(n)})


def model_name(file: str) -> str:
    """What the names of a model's quantizations and of its mmproj have in common."""
    name = PurePosixPath(file).name.lower()
    return re.sub(r"[\W_]", "", NOT_NAME.sub("", SPLIT.sub(r"\1", name)))


def choose_model(names: Iterable[str], tag: str | None, place: str, usual: str = "") -> str:
    """`tag` is a quantization's name or a file's. `usual` is the tag to assume among several."""
    if not (found := models(names)):
        raise ModelError(f"{place} has no GGUF file of a model")
    wanted = tag or usual * (len(found) > 1)
    if len(tagged := _tagged(found, wanted) if wanted else found) != 1:
        problem = "several GGUF models" if tagged else f"no GGUF file for {wanted}"
        raise ModelError(
            f"{place} has {problem}. Add a colon and the name or the quantization of one of "
            + ", ".join(tagged or found)
        )
    return tagged[0]


def tag_of(model: str, names: Collection[str]) -> str:
    """What chooses this model among the files: its quantization if that suffices, or its name."""
    file = PurePosixPath(model).name
    tags = [found[0] for found in QUANTIZATION.finditer(file)][-1:]
    return next((tag for tag in tags if _tagged(models(names), tag) == [model]), file)


def mmprojs(names: Iterable[str], model: str = "") -> list[str]:
    """The files of towers. Those named for the model's file come first, and then the best type."""

    def rank(name: str) -> tuple[bool, list[bool], str]:
        is_other = bool(model) and model_name(name) != model_name(model)
        return is_other, [not _has_tag(name, each) for each in TOWER_TYPES], name

    own = (name for name in names if "mmproj" in PurePosixPath(name).name.lower())
    return sorted((name for name in own if name.endswith(SUFFIX)), key=rank)


def _tagged(models: list[str], tag: str) -> list[str]:
    tagged = [name for name in models if _has_tag(name, tag)]
    whole = [name for name in tagged if PurePosixPath(name).name == tag]
    # One model may have both "Q4_K_M" and "UD-Q4_K_M".
    return whole or [name for name in tagged if not _has_tag(name, f"UD-{tag}")] or tagged


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(rf"(^|[-_./]){re.escape(tag)}($|[-./])", name, re.IGNORECASE))
