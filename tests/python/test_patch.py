import copy
import functools
import io
import os
import warnings

import accelerate
import peft
import pytest
import torch
import transformers
from support import ROOT, error, on_ranks, perturbed
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.models.llama import modeling_llama

import upslope.torch as up
from upslope.torch import _patched_forwards

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
IDS = torch.arange(3, 21).view(2, 9)
TEXT = SIZES | {"head_dim": 8}
EYES = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
MODELS = {
    "LlamaForCausalLM": TEXT,
    "MistralForCausalLM": TEXT | {"sliding_window": 4},
    "Qwen2ForCausalLM": TEXT,
    "Qwen3ForCausalLM": TEXT,
    "Qwen3MoeForCausalLM": TEXT
    | {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    | {"mlp_only_layers": [0], "router_aux_loss_coef": 0.5},
    "Gemma2ForCausalLM": TEXT | {"final_logit_softcapping": 2.0},
    "Gemma3ForCausalLM": TEXT,
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": EYES | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4},
        "mm_tokens_per_image": 4,
    },
    "Phi3ForCausalLM": SIZES | {"partial_rotary_factor": 0.5},
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": SIZES | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": EYES | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}


def made(name="LlamaForCausalLM"):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return perturbed(kind(kind.config_class(**copy.deepcopy(MODELS[name])))).train()


def assert_same_step(patched, plain, ids=IDS, **options):
    def seeded(model):
        torch.manual_seed(0)
        return model(ids, **{"labels": ids} | options)

    found, wanted = seeded(patched), seeded(plain)
    assert error(found.loss, wanted.loss) < 1e-5
    (found.loss + wanted.loss).backward()
    for (name, ours), theirs in zip(patched.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None and theirs.grad is None) or error(ours.grad, theirs.grad) < 1e-5, name
    return found


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_a_patched_model_gives_the_same(device, name):
    plain = made(name).to(device)
    ids = IDS.to(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "patch")
        patched = up.patch(copy.deepcopy(plain))
        with up.Inspection(patched, "*") as seen:
            found = assert_same_step(patched, plain, ids, labels=ids.where(ids % 5 != 0, -100), num_items_in_batch=11)
    gate = "activate" if name == "Phi3ForCausalLM" else "linear_glu"
    assert {row["op"] for row in seen.statistics()} >= {"rms_norm", "rotate", gate, "cross_entropy"}
    assert found.logits is None
    for model in (patched, plain):
        model.config.output_router_logits = False
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=3, do_sample=False) for model in (patched, plain)))


@pytest.mark.long
def test_a_patched_model_compiles_whole_or_by_layer():
    plain = made()
    plain.config.use_cache = False
    whole, by_layer = (up.patch(copy.deepcopy(plain)) for _ in range(2))
    whole.compile(backend="aot_eager", fullgraph=True)
    for layer in by_layer.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for model in (whole, by_layer):
        assert assert_same_step(model, copy.deepcopy(plain)).logits is None


@pytest.mark.long
@pytest.mark.parametrize("recomputes", [False, True])
def test_what_a_card_leaves_to_the_compiler_gives_the_same(monkeypatch, recomputes):
    monkeypatch.setattr(_patched_forwards, "_is_left_to_compiler", lambda x: torch.compiler.is_compiling())
    plain = made()
    plain.config.use_cache = False
    if recomputes:
        plain.gradient_checkpointing_enable()
        plain.disable_input_require_grads()  # its hook cannot be compiled
    patched = up.patch(copy.deepcopy(plain))
    torch.compiler.reset()
    patched.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(patched, plain)


@pytest.fixture
def attentions(monkeypatch):
    """Treats every device as one with a faster attention, and lists the calls of Upslope's."""
    calls, attend = [], _patched_forwards.causal_attention
    monkeypatch.setattr(_patched_forwards, "_has_faster_backward", lambda q: True)
    monkeypatch.setattr(_patched_forwards, "causal_attention", lambda *x, **k: (calls.append(k), attend(*x, **k))[1])
    return calls


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_causal_attention_gives_the_same(attentions, name):
    plain = made(name)
    assert_same_step(up.patch(copy.deepcopy(plain)), plain)
    # Mistral's window is shorter than the text, and Gemma 2 caps its scores.
    assert bool(attentions) == (name not in ("MistralForCausalLM", "Gemma2ForCausalLM"))


@pytest.mark.long
def test_causal_attention_compiles(attentions):
    plain = made()
    plain.config.use_cache = False
    patched = up.patch(copy.deepcopy(plain))
    torch.compiler.reset()
    patched.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(patched, plain)
    assert len(attentions) == 2


@pytest.mark.parametrize("why", ["padding", "packing", "dropout", "not causal", "eager", "registered", "replaced"])
def test_any_other_attention_stays_transformers_own(attentions, monkeypatch, why):
    plain = made()
    plain.config.use_cache = False
    patched = up.patch(copy.deepcopy(plain))
    options = {"padding": {"attention_mask": IDS > 4}, "packing": {"position_ids": IDS % 4}}.get(why, {})
    for model in (plain, patched):
        model.set_attn_implementation("eager" if why == "eager" else "sdpa")
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.5 if why == "dropout" else 0.0
            layer.self_attn.is_causal = why != "not causal"
    if why == "registered":
        sdpa = modeling_llama.ALL_ATTENTION_FUNCTIONS["sdpa"]
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", lambda *x, **k: sdpa(*x, **k))
    elif why == "replaced":
        name = "scaled_dot_product_attention"
        monkeypatch.setattr(torch.nn.functional, name, doubled(getattr(torch.nn.functional, name)))
    assert_same_step(patched, plain, **options)
    assert not attentions


@pytest.mark.long
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM", "Gemma3ForCausalLM"])
def test_a_compiled_model_drops_only_a_mask_that_says_nothing(name):
    def note_masks(graph, inputs):
        calls = [node for node in graph.graph.nodes if "scaled_dot_product_attention" in str(node.target)]
        masked.append(any(call.kwargs["attn_mask"] is not None for call in calls))
        return graph

    plain, masked = made(name), []
    plain.config.use_cache = False
    patched = up.patch(copy.deepcopy(plain))
    torch.compiler.reset()
    patched.compile(backend=note_masks, fullgraph=True)
    for options in ({}, {"position_ids": IDS % 4}, {"attention_mask": IDS > 4}):
        assert_same_step(patched, plain, **options)
    assert masked == [name != "LlamaForCausalLM", True, True]  # The other families have sliding windows.
    for call in (patched.forward, patched):  # transformers cannot make its hooks while it is compiled
        assert len(call(IDS, output_hidden_states=True).hidden_states) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"labels": IDS.where(IDS > 8, 0), "ignore_index": 0},
        {"labels": IDS[:, -3:], "logits_to_keep": 3},
        {"shift_labels": IDS.flip(1), "num_items_in_batch": torch.tensor(5)},
    ],
    ids=lambda options: list(options)[-1],
)
def test_the_loss_takes_its_arguments(options):
    assert assert_same_step(up.patch(made()), made(), **options).logits is None


def test_logits_are_skipped_as_the_call_says():
    model = up.patch(made())
    assert error(model(IDS, labels=IDS, skip_logits=False).logits, made()(IDS).logits) < 1e-5
    assert model.eval()(IDS, labels=IDS, skip_logits=True).logits is None
    _, logits, cache = model.train()(IDS, labels=IDS, return_dict=False)
    assert logits is None and cache.get_seq_length() == 9
    with pytest.raises(ValueError, match="skip_logits needs labels"):
        model(IDS, skip_logits=True)
    assert up.patch(model, fused_linear_cross_entropy=False)(IDS, labels=IDS).logits is not None


def doubled(function):
    return functools.wraps(function)(lambda *arguments, **options: 2 * function(*arguments, **options))


def double_output(module):
    module.register_forward_hook(lambda module, inputs, y: 2 * y)


RAMP = torch.linspace(0.5, 1.5, 8)


def tilt_tables(module, arguments, options):
    cos, sin = options["position_embeddings"]
    return arguments, options | {"position_embeddings": (cos * RAMP, sin)}


def tilt_in_place(module, arguments, options):
    options["position_embeddings"][1].mul_(RAMP)


def penalise_logits(module, inputs, output):
    output.loss = output.loss + output.logits.square().mean()


def draw_in_two_places(model):
    mlp = model.model.layers[0].mlp
    mlp.act_fn, mlp.up_proj = torch.nn.RReLU(), torch.nn.Sequential(mlp.up_proj, torch.nn.Dropout())


CHANGES = {
    "loss_function": lambda m: setattr(m, "loss_function", doubled(m.loss_function)),
    "hooked head": lambda m: double_output(m.lm_head),
    "wrapped head": lambda m: setattr(m, "lm_head", torch.nn.Sequential(m.lm_head, torch.nn.Tanh())),
    "activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "hooked activation": lambda m: double_output(m.model.layers[0].mlp.act_fn),
    "trained tables": lambda m: m.model.rotary_emb.register_forward_hook(
        lambda module, inputs, tables: tuple(x * m.model.norm.weight[:8] for x in tables)
    ),
    "one sine": lambda m: m.model.rotary_emb.register_forward_hook(lambda module, x, y: (y[0], y[1][..., :1])),
    "hooked model": lambda m: m.register_forward_hook(penalise_logits),
    "random activation": draw_in_two_places,
    "one gain": lambda m: setattr(m.model.norm, "weight", torch.nn.Parameter(torch.tensor([2.0]))),
    "one value": lambda m: m.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, x, y: y[..., :1]),
    "float64": lambda m: m.double(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_a_customised_part_is_left_unfused(change, is_patched_first):
    plain, patched = made(), up.patch(made()) if is_patched_first else made()
    for model in (plain, patched):
        CHANGES[change](model)
    with pytest.warns(UserWarning, match="unfused"):
        assert_same_step(up.patch(patched), plain)


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaRMSNorm, "forward"),
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama, "rotate_half"),
        (type(transformers.activations.ACT2FN["silu"]), "forward"),
        (torch.nn.Linear, "forward"),
        (torch.nn.functional, "linear"),
        (torch.nn.functional, "cross_entropy"),
    ],
    ids=["norm", "mlp", "rotation", "activation", "linear", "product", "cross_entropy"],
)
@pytest.mark.filterwarnings("ignore:patch")
def test_a_function_replaced_in_a_library_is_followed(monkeypatch, owner, name, is_patched_first):
    patched = up.patch(made()) if is_patched_first else made()
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert_same_step(up.patch(patched), made())


def test_a_batch_with_no_labels_has_pytorchs_loss():
    for model in (made(), up.patch(made())):
        loss = model(IDS, labels=torch.full_like(IDS, -100)).loss
        loss.backward()
        assert loss.isnan() and not model.lm_head.weight.grad.any()


def in_forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.sin()))).tangent


@pytest.mark.parametrize(
    "transform",
    [in_forward_mode, lambda f, x: torch.jit.trace(f, x)(x.sin()), lambda f, x: make_fx(f)(x)(x.sin())],
    ids=["forward_ad", "jit", "make_fx"],
)
@pytest.mark.filterwarnings("ignore:patch", "ignore::DeprecationWarning")
def test_a_tracer_sees_every_op(transform):
    layers = [model.requires_grad_(False).model.layers[0] for model in (up.patch(made()), made())]
    x = torch.randn(3, 32)
    assert error(*(transform(torch.nn.Sequential(each.input_layernorm, each.mlp), x) for each in layers)) < 1e-5


TILTS = {
    "hooked": lambda m: m.model.rotary_emb.register_forward_hook(lambda module, x, y: (y[0] * RAMP, y[1])),
    "a layer's": lambda m: m.model.layers[1].register_forward_pre_hook(tilt_tables, with_kwargs=True),
    "in place": lambda m: m.model.layers[0].register_forward_pre_hook(tilt_in_place, with_kwargs=True),
}


@pytest.mark.parametrize("tilt", TILTS)
@pytest.mark.filterwarnings("error:patch")
def test_customised_tables_stay_fused(tilt):
    plain, patched = made(), up.patch(made())
    for model in (plain, patched):
        TILTS[tilt](model)
    assert_same_step(patched, plain)


@pytest.mark.parametrize("change", [TILTS["a layer's"], CHANGES["trained tables"]], ids=["tilted", "trained"])
@pytest.mark.long
def test_a_compiled_model_follows_tables_customised_after_patching(change):
    plain, patched = made(), up.patch(made())
    for model in (plain, patched):
        model.config.use_cache = False
        change(model)
    torch.compiler.reset()
    patched.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(patched, plain)


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("change", ["hook", "bias", "frozen"])
def test_an_mlp_follows_each_of_its_projections(name, change):
    plain, patched = made(), up.patch(made())
    for model in (plain, patched):
        part = getattr(model.model.layers[1].mlp, name)
        if change == "hook":
            double_output(part)
        elif change == "bias":
            part.bias = torch.nn.Parameter(torch.ones(part.out_features))
        else:
            part.requires_grad_(False)
    assert_same_step(patched, plain)


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["norm"], init_lora_weights=False
    ),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.filterwarnings("error:patch")
def test_adapters_and_checkpointing_stay_fused(adapter, use_reentrant):
    def adapted(model):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        return peft.get_peft_model(model, ADAPTERS[adapter]())

    for patched in (adapted(up.patch(made())), up.patch(adapted(made()))):
        assert assert_same_step(copy.deepcopy(patched), adapted(made())).logits is None


def step_under_fsdp2(rank):
    warnings.filterwarnings("error", "patch")
    plain, sharded, mesh = made(), up.patch(made()), init_device_mesh("cpu", (2,))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    found = sharded(IDS[[rank]], labels=IDS[[rank]])
    (found.loss + plain(IDS, labels=IDS).loss).backward()
    assert found.logits is None
    return max(
        error(x.grad.full_tensor(), y.grad) for x, y in zip(sharded.parameters(), plain.parameters(), strict=True)
    )


@pytest.mark.long
def test_a_sharded_model_stays_fused():
    assert max(on_ranks(2, step_under_fsdp2)) < 1e-5


def test_a_subclass_keeps_its_forward():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, *arguments, **options):
            result = super().forward(*arguments, **options)
            result.loss += result.logits.square().mean()
            return result

    plain = perturbed(Penalised(made().config))
    with pytest.warns(UserWarning, match="Penalised"):
        assert_same_step(up.patch(copy.deepcopy(plain)), plain)


def test_a_wide_norm_widens_its_output():
    losses = []
    for model in (made(), up.patch(made())):
        model.bfloat16().lm_head.float()
        model.model.norm.float()
        losses.append(model(IDS, labels=IDS).loss)
    assert error(*losses) < 2 * torch.finfo(torch.bfloat16).eps


def test_copies_are_fused_and_use_their_own_weights(tmp_path):
    original = up.patch(made())
    torch.save(original, file := io.BytesIO())
    copies = [copy.deepcopy(original), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    original.save_pretrained(tmp_path)
    replica = original.model.norm._replicate_for_data_parallel()
    replica.weight = torch.full((32,), 2.0)
    perturbed(original)
    for model in copies:
        assert assert_same_step(model, made()).logits is None
    assert error(replica(torch.ones(1, 32)), replica.weight[None]) < 1e-5
    assert_same_step(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), made())


def test_what_accelerate_wrapped_stays_wrapped(tmp_path):
    model = made()
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    with pytest.warns(UserWarning, match="Patch before accelerate"):
        up.patch(model)
    assert error(model(IDS, labels=IDS).loss, made()(IDS, labels=IDS).loss) < 1e-5


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="Llama.*Linear"):
        up.patch(torch.nn.Linear(2, 2))


@pytest.mark.slow
def test_a_real_model_follows_its_loss():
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
