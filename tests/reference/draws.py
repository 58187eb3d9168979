"""The random choices of a training run, as src/upslope/train/draws.h defines them."""

import math

ORDER, NOISE, TIMESTEP, ANGLE, DROPS, ADAPTER, SPLIT, HELD_OUT_NOISE = range(8)


def mixed(bits):
    bits = (bits + 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def draw_bits(seed, purpose, count):
    return mixed(mixed(mixed(seed) + purpose) + count)


def digest_of(text):
    bits = 0
    for byte in text.encode():
        bits = mixed(bits + byte)
    return bits


def first_values(name, like, seed):
    """Returns a LoRA's down factor as it starts, in the shape of `like`."""
    first = draw_bits(seed, ADAPTER, digest_of(name))
    values = like.new_tensor([2 * fraction(mixed(first + i)) - 1 for i in range(like.numel())])
    return values.view_as(like) / math.sqrt(like.shape[1])


def quantile_at(seed, place, is_logit_normal):
    u = fraction(draw_bits(seed, TIMESTEP, place))
    if not is_logit_normal:
        return u
    normal = math.sqrt(-2 * math.log(1 - u)) * math.cos(2 * math.pi * fraction(draw_bits(seed, ANGLE, place)))
    return 1 / (1 + math.exp(-normal))


def fraction(bits):
    return (bits >> 11) / 2**53
