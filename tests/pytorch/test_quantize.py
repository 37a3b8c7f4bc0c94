"""`wt.quantize`, and 4-bit weights under autograd and the compiler."""

import copy
import io

import pytest
from plans import everywhere

import warploom as wl

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warploom.torch")
nn = torch.nn

KINDS = [{}, {"group_size": None, "zero_points": True}, {"format": "mxfp4"}]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def mlp(place="sim", seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(160, 64), nn.Tanh(), nn.Linear(64, 20, bias=False))
    return model.to("cuda" if place == "gpu" else "cpu", dtype)


def tokens(model, rows=3):
    return torch.randn(rows, 160, generator=torch.Generator().manual_seed(1)).to(model[0].bias)


def twin_of(quantized, plain):
    """`plain`, in float32, with the values of the quantised model's weights."""
    plain = plain.float()
    for name, layer in plain.named_modules():
        if hasattr(ours := quantized.get_submodule(name), "packed"):
            layer.weight.data = ours.packed.dequantize(torch.float32)
        elif hasattr(ours, "gate_up"):
            layer.gate_up_proj.data = ours.gate_up.dequantize(torch.float32)
            layer.down_proj.data = ours.down.dequantize(torch.float32)
    return plain


def close(found, wanted, tolerance=0.02):
    return (found.float() - wanted).norm() <= tolerance * wanted.norm()


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=128, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).bfloat16()


@everywhere
@pytest.mark.parametrize("options", KINDS, ids=str)
def test_layers_hold_what_wl_quantize_gives_and_no_float_weight(options, place):
    model = mlp(place)
    wanted = wl.quantize(model[0].weight.detach(), **options)

    report = wt.quantize(model, **options)

    assert report.taken == ["0", "2"] and [name for name, _ in model.named_parameters()] == [
        "0.bias"
    ]
    assert all(map(torch.equal, model[0].packed.arguments[:2], wanted._packed))
    assert torch.equal(model[0].packed.dequantize(torch.float32), wanted.dequantize())


@everywhere
@pytest.mark.parametrize("backend", [None, "aot_eager", "warploom"])
def test_the_output_and_the_gradients_are_the_dequantised_models(backend, place):
    model = mlp(place)
    wt.quantize(model, zero_points=True)
    twin, x = twin_of(model, mlp(place)), tokens(model).requires_grad_()
    wide = x.detach().float().requires_grad_()
    run = {None: lambda m: m, "warploom": wt.compile}.get(backend) or (
        lambda m: torch.compile(m, backend=backend, fullgraph=True)
    )

    found, wanted = run(model)(x), twin(wide)
    (found.float().square().sum() + wanted.square().sum()).backward()

    assert close(found, wanted) and close(x.grad, wide.grad)
    assert close(model[0].bias.grad, twin[0].bias.grad)


def test_a_quantized_language_model_compiles_for_inference(device):
    model, ids = tiny_llama().to(device), torch.tensor([[3]], device=device)
    wt.quantize(model, group_size=32)

    with torch.no_grad():
        assert close(wt.compile(model)(ids).logits, model(ids).logits.float())


@pytest.mark.parametrize("function", [wl.linear, wt.linear])
def test_a_fused_activation_has_a_gradient(function):
    weight, x = wl.quantize(torch.randn(32, 64) / 8, group_size=32), torch.randn(2, 64).half()
    x, wide = x.requires_grad_(), x.detach().float().requires_grad_()
    gate, value = (wide @ weight.dequantize().T).chunk(2, -1)

    function(x, weight, activation="swiglu").sum().backward()
    (nn.functional.silu(gate) * value).sum().backward()

    assert close(x.grad, wide.grad)


def test_a_plain_function_of_a_quantized_weight_compiles_whole():
    weight, x = wl.quantize(torch.randn(16, 64)), torch.randn(2, 64).half()

    def both(x):
        return wl.linear(x, weight) + wt.linear(x, weight, activation="relu")

    assert torch.equal(torch.compile(both, backend="aot_eager", fullgraph=True)(x), both(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inputs_that_the_kernels_do_not_take_still_get_the_answer(dtype):
    model = mlp(dtype=torch.float32)
    wt.quantize(model)
    twin, x = twin_of(model, mlp(dtype=torch.float32)), tokens(model)

    with torch.autocast("cpu", torch.bfloat16):
        assert close(model(x), twin(x).float())
    assert close(model.to(dtype)(x.to(dtype)), twin(x), 1e-5) and model[0].weight.dtype == dtype


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("way", ["safetensors", "assigned from meta", "pickled", "copied"])
def test_it_saves_and_loads(options, way, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, other = mlp(), mlp(seed=1).to("meta" if "meta" in way else "cpu")
    for each in model, other:
        wt.quantize(each, **options)

    if way == "safetensors":
        address = other[0].packed.codes.data_ptr()
        safetensors.save_model(model, tmp_path / "m")
        safetensors.load_model(other, tmp_path / "m")
        assert other[0].packed.codes.data_ptr() == address
    elif way == "pickled":
        torch.save(model, buffer := io.BytesIO())
        assert model[0].packed.codes.numpy().tobytes()[:256] not in buffer.getvalue()
        other = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    elif way == "copied":
        other = copy.deepcopy(model)
    else:
        other.load_state_dict(model.state_dict(), assign=True)

    for name, ours in model.named_buffers():
        assert torch.equal(ours, other.get_buffer(name))


@pytest.mark.parametrize(
    "options", [{"zero_points": True}, {"group_size": 32}, {"format": "mxfp4"}]
)
def test_a_checkpoint_of_another_kind_is_refused_even_if_not_strict(options):
    model, other = mlp(), mlp()
    wt.quantize(model)
    wt.quantize(other, **options)
    for source, target in (model, other), (other, model):
        with pytest.raises(RuntimeError, match=r"0\.weight_"):
            target.load_state_dict(source.state_dict(), strict=False)


@pytest.mark.parametrize("options", [{"group_size": 32}, *KINDS[1:]], ids=str)
def test_transformers_and_compressed_tensors_load_what_is_saved(options, tmp_path):
    pytest.importorskip("compressed_tensors")
    model, ids = tiny_llama(), torch.tensor([[1, 2, 3]])
    report = wt.quantize(model, **options)
    model.save_pretrained(tmp_path)

    loaded = type(model).from_pretrained(tmp_path)

    assert list(report.left) == ["lm_head"]
    assert close(loaded(ids).logits, twin_of(model, tiny_llama())(ids).logits)


def tiny_experts(seed=0):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(
        vocab_size=50, hidden_size=64, moe_intermediate_size=32, num_hidden_layers=1, head_dim=32,
        num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2,
        initializer_range=0.1,
    )  # fmt: skip
    torch.manual_seed(seed)
    return transformers.Qwen3MoeForCausalLM(config).bfloat16()


@everywhere
@pytest.mark.parametrize("way", ["eager", "compiled", "float32"])
def test_experts_are_the_dequantised_ones(way, place):
    device, name = "cuda" if place == "gpu" else "cpu", "model.layers.0.mlp.experts"
    model = tiny_experts().to(device)
    assert name in wt.quantize(model, group_size=32, ignore=["*attn*", "lm_head"]).taken
    ours, theirs = (
        m.get_submodule(name) for m in (model, twin_of(model, tiny_experts().to(device)))
    )
    theirs.config._experts_implementation = "eager"
    x, weights = torch.randn(6, 64).bfloat16().to(device), torch.rand(6, 2).to(device)
    experts = torch.arange(12, device=device).view(6, 2) % 4

    run = wt.compile(ours) if way == "compiled" else ours
    found = run(x.float() if way == "float32" else x, experts, weights)

    assert close(found, theirs(x.float(), experts, weights))


def test_experts_are_saved_one_layer_each_and_load_again(tmp_path):
    pytest.importorskip("compressed_tensors")
    model, other, ids = tiny_experts(), tiny_experts(seed=1), torch.tensor([[1, 2, 3]])
    for each in model, other:
        wt.quantize(each, group_size=32)
    saved = model.state_dict()

    other.load_state_dict(saved)
    model.save_pretrained(tmp_path)

    assert saved["model.layers.0.mlp.experts.3.up_proj.weight_packed"].shape == (32, 8)
    assert all(torch.equal(x, other.get_buffer(name)) for name, x in model.named_buffers())
    wanted = twin_of(model, tiny_experts())(ids).logits
    assert close(type(model).from_pretrained(tmp_path)(ids).logits, wanted, 0.05)


def test_what_is_left_has_a_reason():
    model = nn.ModuleDict({name: nn.Linear(32, 16) for name in ("a", "tied", "too", "router")})
    model["too"].weight, model["ragged"] = model["tied"].weight, nn.Linear(30, 16)

    report = wt.quantize(model, ignore=["rout*"])

    assert report.taken == ["a"]
    assert "shares" in report.left["too"] and "multiple of 8" in report.left["ragged"]
    assert "already" in wt.quantize(model).left["a"]


def test_a_write_to_the_weight_is_refused_and_not_lost():
    model = mlp()
    wt.quantize(model)
    weight = model[0].weight

    def merge():
        weight.data = weight.data + 1

    writes = [
        merge,
        lambda: weight.data.add_(1),
        lambda: weight[0].zero_(),
        model[0].reset_parameters,
    ]
    for write in writes:
        with pytest.raises(wl.Error, match="cannot be changed"):
            write()
    assert type(weight + 1) is torch.Tensor and weight.clone().add_(1).shape == (64, 160)


def test_a_gptq_weight_with_activation_order_goes_in_and_is_saved():
    model, random = mlp(), torch.Generator().manual_seed(0)
    qweight, qzeros = (torch.randint(2**31, s, generator=random).int() for s in [(20, 64), (5, 8)])
    g_idx = torch.randperm(160, generator=random).int() // 32
    weight = wl.QuantizedWeight.from_gptq(qweight, qzeros, torch.rand(5, 64).half(), g_idx)

    assert wt.quantize(model, weights={"0": weight}).taken == ["0"]

    saved = {name[2:]: x for name, x in model.state_dict().items() if name.startswith("0.weight")}
    del saved["weight_shape"]
    again = wl.QuantizedWeight.from_compressed_tensors(**saved)
    assert torch.equal(again.dequantize(), weight.dequantize())
    model.load_state_dict(model.state_dict())
    assert close(model[0](tokens(model)), tokens(model).float() @ weight.dequantize().T)
    with pytest.raises(RuntimeError, match="weight_g_idx does not make groups of 32"):
        model.load_state_dict(model.state_dict() | {"0.weight_g_idx": g_idx // 2})


def test_a_model_on_meta_is_recorded():
    model = mlp().to("meta")
    wt.quantize(model)
    with wt.record() as recording:
        model(tokens(model))
    assert [(p.op, p.n, p.bias) for p in recording.counts] == [
        ("quantized_linear", 64, True),
        ("quantized_linear", 20, False),
    ]


def test_a_layer_of_a_real_model_agrees_with_its_dequantised_twin():
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"{SMOLLM} cannot be downloaded: {error}")
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:1], 1
    ids, twin = torch.tensor([[504, 3575, 282, 4649, 314]]), copy.deepcopy(model.model)

    with torch.no_grad():
        unrounded = twin(ids).last_hidden_state.float()
        report = wt.quantize(model)
        with wt.record() as recording:
            found = model.model(ids).last_hidden_state
        wanted = twin_of(model.model, twin)(ids).last_hidden_state

    assert len(report.taken) == sum(n for p, n in recording.counts.items() if "quant" in p.op) == 7
    assert close(found, wanted) and not close(found, unrounded) and close(found, unrounded, 0.5)


def test_the_joined_operator_passes_opcheck():
    from warploom.operators.quantized.torch_op import JOINED_LINEAR

    x = torch.randn(3, 128, dtype=torch.bfloat16)
    weights = [wl.quantize(torch.randn(16, 128, dtype=torch.bfloat16)) for _ in range(2)]
    codes, scales = ([weight._packed[field] for weight in weights] for field in range(2))

    arguments = x, codes, scales, [], [], "swiglu", False
    torch.library.opcheck(JOINED_LINEAR.op, arguments, test_utils=("test_faketensor",))
    gate, value = (x.float() @ weight.dequantize().T for weight in weights)
    found, expected = JOINED_LINEAR(*arguments).float(), torch.nn.functional.silu(gate) * value
    torch.testing.assert_close(found, expected, atol=1.0, rtol=0.02)


def test_the_report_gives_the_share_of_the_weights_that_was_rounded():
    model = nn.Sequential(nn.Linear(32, 96), nn.Linear(32, 32))

    report = wt.quantize(model, ignore=["1"])

    assert report.share == 0.75 and "75%" in str(report) and "autograd" not in str(report)


@pytest.mark.parametrize("ignore", [None, []])
def test_adapters_routers_and_small_heads_keep_their_weights(ignore):
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("base", "lora_A")})
    model.adapter_layer_names = ("lora_A",)
    model["experts"] = nn.ModuleList(nn.Linear(32, 16) for _ in range(16))
    model["router"], model["score"] = nn.Sequential(nn.Linear(32, 16)), nn.Linear(32, 2)

    report = wt.quantize(model, ignore=ignore)

    assert list(report.left) == ["lora_A", "router.0", "score"] and len(report.taken) == 17
    assert model["lora_A"].weight.requires_grad
