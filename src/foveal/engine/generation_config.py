from foveal.worker.generation_config import own_recipe, read_eos_ids, read_sampling_defaults

__all__ = ["own_recipe", "read_eos_ids", "read_sampling_defaults"]
