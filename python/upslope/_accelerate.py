from typing import Any, TypeVar

P = TypeVar("P")


def accelerate(
    pipe: P, *, quantize: str | None = None, preset: str | None = None, vae: bool = True, **options: Any
) -> P:
    """Makes a diffusers pipeline run Upslope's transformer and VAE decoder, in place, and returns it.

    `quantize` is "fp8" or "int8", and `preset` is "fast" or "fastest". `vae=False` keeps diffusers' decoder. The other
    options are those of `upslope.standalone.Transformer`: single shortcuts, and under torchrun `ulysses_degree`,
    `ring_degree` and `tensor_parallel_degree`. If anything is refused, the pipeline is left as it was.
    """
    from upslope._diffusers.replacements import DecoderReplacement, TransformerReplacement

    def component(name: str) -> Any:
        module = getattr(pipe, name, None)
        return getattr(module, "_orig_mod", module)  # torch.compile wraps a module.

    options |= {"quantize": quantize, "preset": preset}
    replacements: list[Any] = [
        TransformerReplacement(name, component(name), pipe, options)
        for name in ("transformer", "transformer_2")
        if component(name) is not None
    ]
    if not replacements:
        raise ValueError(
            f"accelerate() takes a pipeline of diffusers with a transformer, and {type(pipe).__name__} has none"
        )
    if vae and component("vae") is not None:
        replacements.append(DecoderReplacement("vae", component("vae")))
    for replacement in replacements:
        replacement.check()
    for replacement in replacements:
        replacement.install()
    return pipe
