"""Which LoRA adapter a request asks for."""

import os
from dataclasses import dataclass

from foveal.errors import InputError
from foveal.utils import checks


@dataclass(unsafe_hash=True)
class LoRARequest:
    """An adapter is known by its files, so its name and its id are only the caller's labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # A folder that peft saved, or a name on the hub.
    base_model_name: str | None = None
    load_inplace: bool = False  # Changed files are always read again.

    def __post_init__(self) -> None:
        checks.string("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, low=1)
        if isinstance(self.lora_path, os.PathLike):
            self.lora_path = os.fspath(self.lora_path)
        if not checks.string("lora_path", self.lora_path):
            raise InputError("lora_path is empty")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path


def checked(lora_request: object) -> LoRARequest | None:
    if lora_request is None or isinstance(lora_request, LoRARequest):
        return lora_request
    raise InputError(f"lora_request must be a LoRARequest, not {type(lora_request).__name__}")
