import copy
import os

import pytest
import torch
import transformers
from support import ROOT, error

import upslope.torch as up


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_long_a_patched_model_gives_the_same(device, family):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, num_hidden_layers=2, head_dim=8, **sizes)
    plain = transformers.AutoModelForCausalLM.from_config(config).to(device)
    patched = up.patch(copy.deepcopy(plain))
    ids = torch.randint(50, (2, 9), device=device)
    labels = ids.where(ids % 5 != 0, -100)
    with up.Inspection(patched, "*") as seen:
        found, wanted = (model(ids, labels=labels, num_items_in_batch=11) for model in (patched, plain))
    assert {row["op"] for row in seen.statistics()} >= {"rms_norm", "rotate", "activate", "cross_entropy"}
    assert found.logits is None and error(found.loss, wanted.loss) < 1e-5
    (found.loss + wanted.loss).backward()
    for (name, ours), theirs in zip(patched.named_parameters(), plain.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 1e-5, name
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=3, do_sample=False) for model in (patched, plain)))


def test_long_a_patched_model_compiles_whole_or_by_layer():
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))
    whole, by_layer = (up.patch(copy.deepcopy(plain)) for _ in range(2))
    whole.compile(backend="aot_eager", fullgraph=True)
    for layer in by_layer.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    ids = torch.randint(50, (2, 9))
    for model in (plain, whole, by_layer):
        model(ids, labels=ids).loss.backward()
    for model in (whole, by_layer):
        for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
            assert error(ours.grad, theirs.grad) < 1e-5, name


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="Llama.*Linear"):
        up.patch(torch.nn.Linear(2, 2))


def test_slow_a_real_model_follows_its_loss():
    name = os.environ.get("UPSLOPE_TEST_LLAMA", "HuggingFaceTB/SmolLM2-135M-Instruct")
    place = "cuda" if torch.cuda.is_available() else "cpu"
    text = transformers.AutoTokenizer.from_pretrained(name)((ROOT / "LICENSE").read_text(), return_tensors="pt")
    batches = text.input_ids[0, : 32 * 24].view(32, 1, 24).to(place)

    def losses(prepare):
        model = prepare(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(place).train())
        optimiser = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        for ids in batches:
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.item()

    found, wanted = list(losses(up.patch)), list(losses(lambda model: model))
    print("The largest difference is", max(abs(a / b - 1) for a, b in zip(found, wanted, strict=True)))
    assert found == pytest.approx(wanted, rel=1e-4)
