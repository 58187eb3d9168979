"""The node pack's passes against diffusers, for the families that the ComfyUI of test_comfyui.py predates.

Each test calls the pack as ComfyUI's sampler would call its own network. None needs ComfyUI.
"""

import runpy

import diffusers
import pytest
import torch
from support import DATA, ROOT, error

from upslope.standalone import Transformer

pytestmark = pytest.mark.long
predict = runpy.run_path(ROOT / "comfyui/families.py")["predict"]
SIGMA = torch.tensor([0.75, 0.75])
OPTIONS = {"uuids": ["negative", "positive"], "sample_sigmas": torch.tensor([1.0, 0.75, 0.0]), "patches": {}}


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def both(name):
    theirs = diffusers.AutoModel.from_pretrained(str(DATA / name), subfolder="transformer").float()
    return theirs, Transformer.from_file(DATA / name, dtype=torch.float32)


def tokens(*pictures):
    return torch.cat([x.flatten(2).mT for x in pictures], 1)


def grid(*axes):
    return torch.cartesian_prod(*(torch.tensor(axis) for axis in axes))


def test_z_image():
    theirs, ours = both("z-image-odd")
    x, text = torch.randn(2, 16, 4, 6), torch.randn(2, 5, 24)
    wanted = -torch.stack(theirs(list(x.unsqueeze(2)), 1 - SIGMA, list(text))[0]).squeeze(2)
    assert error(predict(ours, x, SIGMA, OPTIONS, context=text, num_tokens=5, control=None), wanted) < 1e-4
    with pytest.raises(ValueError, match="ref_latents.* to Z-Image"):
        predict(ours, x, SIGMA, OPTIONS, context=text, ref_latents=[x])


def test_klein():
    theirs, ours = both("klein-odd")
    x, reference, text = torch.randn(2, 20, 3, 4), torch.randn(2, 20, 2, 3), torch.randn(2, 5, 30)
    places = torch.cat([grid([0], range(3), range(4), [0]), grid([10], range(2), range(3), [0])])
    wanted = theirs(tokens(x, reference), text, SIGMA, places, grid([0], [0], [0], range(5)))[0][:, :12]
    found = predict(ours, x, SIGMA, OPTIONS, context=text, guidance=torch.full([2], 3.5), ref_latents=[reference])
    assert error(tokens(found), wanted) < 1e-4


@pytest.mark.parametrize("count", [0, 2])
def test_qwen_image21(count):
    theirs, ours = both("qwen-image21-odd")
    x, text = torch.randn(2, 6, 4, 6), torch.randn(2, 10, 24)
    references = [torch.randn(2, 6, 2, 4), torch.randn(2, 6, 6, 2)][:count]
    slots = torch.tensor([0, 1, 1, 0, 0, 1, 1, 1, 0, 0]).bool() & bool(count)
    shapes = [[(1, *picture.shape[2:]) for picture in (*references, x)]] * 2
    marked = torch.cat([slots, torch.ones(6, dtype=torch.bool)]).expand(2, -1)
    wanted = theirs(tokens(*references, x), text, SIGMA, shapes, marked)[0][:, -24:]
    found = predict(
        ours, x, SIGMA, OPTIONS, context=text[:, ~slots], ref_latents=references, image_slots=[1, 3][:count]
    )
    assert error(tokens(found), wanted) < 1e-4


def test_krea2():
    theirs, ours = both("krea2-odd")
    x, text = torch.randn(2, 5, 1, 4, 6), torch.randn(2, 5, 4, 18)
    places = torch.cat([torch.zeros(5, 3), grid([0], range(2), range(3))])
    wanted = theirs(tokens(torch.pixel_unshuffle(x[:, :, 0], 2)), text, SIGMA, places)[0]
    found = predict(ours, x, SIGMA, OPTIONS, context=text.flatten(2))
    assert error(tokens(torch.pixel_unshuffle(found[:, :, 0], 2)), wanted) < 1e-4
