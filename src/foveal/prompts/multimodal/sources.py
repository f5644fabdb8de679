from foveal.prompts.modalities import require_modality

__all__ = ["require_modality"]
