"""Noise from a torch.Generator, drawn as diffusers' randn_tensor draws it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class TorchNoise:
    """One generator fills all prompts' latents in one draw. A list has a generator for each prompt.

    A picture is encoded once for all prompts, so each of the VAE's draws is shared, and comes from the first generator.
    """

    def __init__(self, generator: Any, prompts: int, has_latents: bool) -> None:
        import torch

        self._generators = list(generator) if isinstance(generator, list | tuple) else [generator]
        if not all(isinstance(each, torch.Generator) for each in self._generators):
            raise ValueError("generator must be a torch.Generator, or a list of them. For a number, give seed")
        if isinstance(generator, list | tuple) and len(generator) != prompts:
            raise ValueError(f"there are {len(generator)} generators for {prompts} results. Give one for each")
        self._prompts = prompts
        self._draws: dict[int, list[NDArray[np.float32]]] = {}

        # Where a seed gives the same noise, the result records it, and can be made again without PyTorch.
        first = self._generators[0]
        is_fresh = prompts == 1 and not has_latents and first.device.type == "cpu"
        is_fresh = is_fresh and first.get_state().equal(torch.Generator().manual_seed(first.initial_seed()).get_state())
        self.seed: int | None = first.initial_seed() % 2**63 if is_fresh else None

    def __call__(
        self, prompt: int, draw: int, count: int, is_of_vae: bool, first_prompt: int = 0
    ) -> NDArray[np.float32] | None:
        """Returns a prompt's noise, or None if the seed gives the same. The generator advances in either case."""
        import torch

        prompt += first_prompt
        if draw not in self._draws:
            generators = self._generators[:1] if is_of_vae else self._generators
            shape = (1 if is_of_vae else self._prompts // len(generators), count)
            drawn = [torch.randn(shape, generator=each, device=each.device, dtype=torch.float32) for each in generators]
            self._draws[draw] = [row for rows in drawn for row in rows.cpu().numpy()]
        rows = self._draws.pop(draw) if prompt + 1 == self._prompts else self._draws[draw]
        return rows[0 if is_of_vae else prompt] if self.seed is None else None
