from typing import Any, NoReturn

import torch
from comfy.model_patcher import ModelPatcher

from upslope.standalone import Transformer

from .families import is_given, refusal
from .loras import loras_of
from .network import refuse_saving


def load_within(transformer: Transformer, device: torch.device, budget: float) -> None:
    """Keeps as many blocks on the device as fit in `budget` bytes, beside the buffers that the rest stream into."""
    size, loaded = transformer.planned_bytes, transformer.loaded_bytes
    if transformer.device == device and loaded <= budget < loaded + size / 5:
        return  # The budget wavers from job to job, and each change would load all weights again.
    for tenths in reversed(range(max(int(10 * budget / size), 1))):
        transformer.load(device, tenths / 10)
        if transformer.loaded_bytes <= budget:
            return


class UpslopePatcher(ModelPatcher):
    """A MODEL whose weights Upslope holds. Its clones share them, and each brings its own LoRAs when it is loaded.

    The methods take any further arguments, which later releases add to tune how ComfyUI moves its own weights.
    """

    state_dict_for_saving = refuse_saving

    @property
    def transformer(self) -> Transformer:
        return self.model.diffusion_model.upslope

    def load(self, device_to: Any = None, lowvram_model_memory: float = 0, *more: Any, **keywords: Any) -> None:
        """Keeps at most `lowvram_model_memory` bytes of weights on the device. 0 stands for no limit."""
        model, device = self.model, device_to or self.load_device
        if model.current_weight_patches_uuid != self.patches_uuid:
            self.transformer.set_loras(loras_of(model.diffusion_model, self.patches))
            model.current_weight_patches_uuid = self.patches_uuid
        streams = 0 < lowvram_model_memory < self.model_size()
        if streams:
            load_within(self.transformer, device, lowvram_model_memory)
        else:
            self.transformer.load(device)
        model.device, model.model_lowvram = device, streams
        model.model_loaded_weight_memory = self.transformer.loaded_bytes if streams else self.model_size()

    def _unload(self) -> int:
        freed = self.loaded_size()
        self.transformer.unload()
        self.model.device, self.model.model_lowvram = self.offload_device, False
        self.model.model_loaded_weight_memory = 0
        return freed

    def partially_load(self, device_to: torch.device, extra_memory: float = 0, *more: Any, **keywords: Any) -> int:
        for name in self.object_patches:
            if name.startswith(("diffusion_model", "manual_cast_dtype")):
                raise refusal(f"a patch that replaces {name}")
        for name in ("weight_wrapper_patches", "injections"):
            if is_given(getattr(self, name)):
                raise refusal(f"a patch inside the layers ({name})")
        before = self.loaded_size()
        self.unpatch_model(unpatch_weights=False)  # Another clone's object patches may be in place.
        try:
            self.patch_model(device_to, lowvram_model_memory=max(before + extra_memory, 1))
        except Exception:
            self.detach()
            raise
        return self.loaded_size() - before

    def partially_unload(self, *more: Any, **keywords: Any) -> int:
        """Frees everything, since taking a part back would load all of the weights anyway."""
        return self._unload()

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True, *more: Any, **keywords: Any) -> None:
        super().unpatch_model(unpatch_weights=False)
        if unpatch_weights:
            self._unload()

    def cleanup(self, *more: Any, **keywords: Any) -> None:
        """ComfyUI calls this when a sampler ends, fails or is interrupted."""
        self.transformer.forget()
        super().cleanup(*more, **keywords)

    def get_key_patches(self, *more: Any, **keywords: Any) -> NoReturn:
        raise refusal("model merging")

    def add_hook_patches(self, *more: Any, **keywords: Any) -> NoReturn:
        raise refusal("a hook's LoRA or model")
