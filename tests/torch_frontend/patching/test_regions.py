"""The operations around a norm share its kernel, and the block's behaviour stays as it was."""

import copy
import gc
import pickle
import sys
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional as F
from torch_frontend.matching_support import list_operators
from torch_frontend.support import (
    assert_all_close,
    make_patched_copy,
    observe_launches,
    randomize_module,
    record_launches,
    run_training_step,
)

import primkey.primitives.torch as pt
from primkey.primitives.torch.matching.eager.specialization import Specializer

WIDTH, HEAD_WIDTH = 64, 32
SHAPE = (2, 5, WIDTH)


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Attention(nn.Module):
    """Computes the rotated queries and keys, and the values."""

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD_WIDTH, 1e-6), nn.RMSNorm(HEAD_WIDTH, 1e-6)
        self.head_width = HEAD_WIDTH

    def forward(self, x, tables):
        batch, length, _ = x.shape
        shape = (batch, length, -1, self.head_width)
        query = self.q_norm(self.q_proj(x).view(shape)).transpose(1, 2)
        key = self.k_norm(self.k_proj(x).view(shape)).transpose(1, 2)
        value = self.v_proj(x).view(shape).transpose(1, 2)
        if tables is not None:
            query, key = rotate_halves(query, *tables), rotate_halves(key, *tables)
        return query, key, value


def make_attention_inputs(length=5, device="cpu"):
    angles = torch.randn(length, HEAD_WIDTH, device=device)
    return torch.randn(2, length, WIDTH, device=device), (angles.cos(), angles.sin())


def count_ropes(function, *arguments):
    """Return the result of a call, and how many of its kernels rotate."""
    with torch.no_grad(), record_launches() as launches:
        result = function(*arguments)
    return result, sum("Rotation" in name for post_ops in launches for name in post_ops)


@pytest.fixture
def attention_pair():
    model = randomize_module(Attention())
    return make_patched_copy(model)[0], model


def test_a_qk_norm_and_its_rotation_are_one_kernel(device):
    model, inputs = randomize_module(Attention()).to(device), make_attention_inputs(device=device)
    patched, report = make_patched_copy(model)
    (actual, rope_count), expected = count_ropes(patched, *inputs), model(*inputs)
    assert_all_close(actual, expected)
    assert [each.stride() for each in actual] == [each.stride() for each in expected]
    assert rope_count == 2
    assert report.fused == dict.fromkeys(["q_norm", "k_norm"], "rotate_halves (conditional)")


def test_a_new_length_is_not_recorded_again(attention_pair, monkeypatch):
    patched, model = attention_pair
    count_ropes(patched, *make_attention_inputs(5))
    monkeypatch.delattr(Specializer, "build_specialization")
    actual, rope_count = count_ropes(patched, *(inputs := make_attention_inputs(11)))
    assert_all_close(actual, model(*inputs))
    assert rope_count == 2


@pytest.mark.parametrize("hooked_name", ["q_norm", "k_proj", "v_proj"])
def test_hooks_run_in_the_original_order(attention_pair, hooked_name):
    inputs, logs = make_attention_inputs(), ([], [])
    for model, log in zip(attention_pair, logs, strict=True):
        model(*inputs)
        for name in ("q_proj", hooked_name):
            hook = lambda *arguments, name=name, log=log: log.append((name, arguments[-1]))  # noqa: E731
            model.get_submodule(name).register_forward_hook(hook)
        model(*inputs)
    assert [name for name, _ in logs[0]] == ["q_proj", hooked_name]
    assert_all_close(*([output for _, output in log] for log in logs))


def test_a_helper_that_is_replaced_later_takes_effect(attention_pair, monkeypatch):
    patched, model = attention_pair
    count_ropes(patched, *(inputs := make_attention_inputs()))
    monkeypatch.setattr(sys.modules[__name__], "rotate_halves", lambda x, cos, sin: x + cos)
    assert_all_close(count_ropes(patched, *inputs)[0], model(*inputs))


@pytest.mark.parametrize("name", ["linear", "rms_norm"])
def test_a_torch_function_that_is_replaced_later_takes_effect(attention_pair, monkeypatch, name):
    patched, model = attention_pair
    count_ropes(patched, *(inputs := make_attention_inputs()))
    with torch.no_grad():
        patched(*inputs)
        monkeypatch.setattr(F, name, lambda x, *_: x.sin())
        assert_all_close(patched(*inputs), model(*inputs))


def test_a_side_effect_of_a_helper_happens_once_in_each_call(attention_pair, monkeypatch):
    shapes = []

    def log_shape(x, cos, sin):
        shapes.append(x.shape)
        return x

    monkeypatch.setattr(sys.modules[__name__], "rotate_halves", log_shape)
    count_ropes(attention_pair[0], *make_attention_inputs())
    assert shapes == [(2, 2, 5, HEAD_WIDTH)] * 2


def test_a_bad_input_raises_the_original_error(attention_pair):
    x, tables = make_attention_inputs(5)[0], make_attention_inputs(6)[1]
    messages = []
    for model in attention_pair:
        with pytest.raises(RuntimeError) as error:
            model(x, tables)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_an_unpatched_norm_leaves_its_region(attention_pair):
    patched, _ = attention_pair
    count_ropes(patched, *(inputs := make_attention_inputs()))
    pt.unpatch(patched.q_norm)
    with torch.no_grad(), record_launches() as launches:
        patched(*inputs)
    assert len(launches) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_fuses_with_its_own_parameters(attention_pair, clone):
    patched, model = map(clone, attention_pair)
    for each in (patched, model):
        nn.init.constant_(each.k_norm.weight, 3)
    actual, rope_count = count_ropes(patched, *(inputs := make_attention_inputs()))
    assert_all_close(actual, model(*inputs))
    assert rope_count == 2


class RotatingProcessor:
    def __call__(self, attention, x, tables):
        query = attention.q_norm(x.unflatten(-1, (-1, HEAD_WIDTH))).transpose(1, 2)
        return rotate_halves(query, *tables)


class OtherProcessor:
    def __call__(self, block, x, tables):
        return -block.k_norm(x.unflatten(-1, (-1, HEAD_WIDTH)))


class ProcessedAttention(Attention):
    def forward(self, x, tables):
        return self.processor(self, x, tables=tables)


def test_a_processor_is_fused_and_may_be_swapped():
    model, inputs = randomize_module(ProcessedAttention()), make_attention_inputs()
    model.processor = RotatingProcessor()
    patched, _ = make_patched_copy(model)
    actual, rope_count = count_ropes(patched, *inputs)
    assert_all_close(actual, model(*inputs))
    assert rope_count == 1 and type(patched.processor) is RotatingProcessor
    for processor in (OtherProcessor(), lambda attention, x, tables: x):
        patched.processor = model.processor = processor
        assert_all_close(count_ropes(patched, *inputs)[0], model(*inputs))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.5)
        self.mixer, self.mlp = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))


class PreNorm(Block):
    def forward(self, x):
        x = x + self.drop(self.mixer(x))
        return x + self.mlp(self.norm(x))


class Looping(Block):
    def forward(self, x):
        total = previous = x
        for step in range(3):
            x: torch.Tensor = previous + self.mixer(x)
            y = self.norm(x)
            previous = x
            if step == 2:
                break
            total = total + self.mlp(y)
        return total + y


class Configured(Block):
    def __init__(self):
        super().__init__()
        self.is_parallel = False

    def forward(self, x):
        x = x + self.mixer(x)
        if self.is_parallel:
            return self.mlp(x) + self.norm(x)
        else:
            return x + self.mlp(self.norm(x))


class Captured(Block):
    def forward(self, x):
        get_sum = lambda: total  # noqa: E731
        total = x + self.mixer(x)
        y = self.norm(x + total)
        return self.mlp(y) + get_sum()


@pytest.mark.parametrize("cls", [PreNorm, Looping, Configured, Captured])
def test_the_residual_before_a_norm_is_fused_in_training(cls, device):
    model, x = randomize_module(cls()).to(device).eval(), torch.randn(SHAPE, device=device)
    patched, report = make_patched_copy(model)
    with record_launches() as launches:
        assert_all_close(run_training_step(patched, x), run_training_step(model, x))
    assert launches and report.fused == {"norm": "residual"}


def test_a_setting_that_changes_later_selects_the_other_branch():
    model, x = randomize_module(Configured()), torch.randn(SHAPE)
    patched, _ = make_patched_copy(model)
    patched(x)
    patched.is_parallel = model.is_parallel = True
    assert_all_close(patched(x), model(x))


class UpcastingNorm(nn.Module):
    """It saves a float32 copy of x for the backward pass, where the kernel saves x."""

    def forward(self, x):
        return F.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)


class Updating(Block):
    def forward(self, x):
        x = x + self.mixer(x)
        x += self.mlp(self.norm(x))
        return x


class UpdatingInBranch(Block):
    def forward(self, x):
        x = x + self.mixer(x)
        y = self.mlp(self.norm(x))
        if x.dim() == 3:
            nn.init.zeros_(x)
        return y * x.exp()


@pytest.mark.parametrize(
    ("cls", "copy_count"), [(PreNorm, 0), (Updating, 1), (UpdatingInBranch, 1)]
)
def test_a_saved_sum_is_copied_only_if_it_may_change_in_place(cls, copy_count):
    model, x = cls().bfloat16().eval(), torch.randn(SHAPE).bfloat16().requires_grad_()
    model.norm = UpcastingNorm()
    patched, _ = make_patched_copy(model)
    actual, expected = (run_training_step(each, x)["dx"] for each in (patched, model))
    assert_all_close(actual, expected, rtol=0, atol=2**-4)  # four steps of bfloat16 below 4
    operators = list_operators(patched, x)
    assert (operators.count("aten::clone"), operators.count("aten::add")) == (
        copy_count,
        1 - copy_count,
    )


class Projecting(Block):
    def __init__(self):
        super().__init__()
        self.projection, self.norm = nn.Linear(WIDTH, WIDTH), UpcastingNorm()

    def forward(self, x):
        return self.mlp(self.norm(self.projection(x)))


@pytest.mark.parametrize("cls", [PreNorm, Projecting])
def test_an_input_that_no_other_code_sees_is_saved_without_a_copy(cls):
    model, x = cls().bfloat16(), torch.randn(SHAPE).bfloat16().requires_grad_()
    model.norm = UpcastingNorm()
    patched, _ = make_patched_copy(model)
    with record_launches() as launches:
        patched(x)
        assert "aten::clone" not in list_operators(patched, x) and len(launches) == 2


@pytest.fixture
def mlp_pair(device):
    model = PreNorm()
    model.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
    model = randomize_module(model).to(device).eval()
    return make_patched_copy(model)[0], model


def test_a_norm_before_an_mlp_writes_the_dtype_of_autocast(mlp_pair, device):
    x, layouts = torch.randn(SHAPE, device=device), []
    with observe_launches(layouts.append):
        assert_all_close(*(run_training_step(each, x) for each in mlp_pair))
        with torch.autocast(device, torch.bfloat16):
            actual, expected = (run_training_step(each, x) for each in mlp_pair)
    assert_all_close(actual, expected, rtol=2**-6, atol=2**-5)
    assert [layout.get_item_bytes("y") for layout in layouts[::2]] == [4, 2]


def test_a_region_keeps_the_weights_that_autocast_has_cached(mlp_pair, device):
    x, results = torch.randn(SHAPE, device=device), []
    for model in mlp_pair:
        with torch.autocast(device, torch.bfloat16):
            model(x)
            nn.init.zeros_(model.mlp[0].weight)
            results.append(model(x))
    assert_all_close(*results, rtol=2**-6, atol=2**-5)


def test_a_layer_that_is_compiled_later_leaves_its_region(attention_pair):
    patched, _ = attention_pair
    patched(*(inputs := make_attention_inputs()))
    graphs = []
    patched.q_norm.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    try:
        patched(*inputs)
    finally:
        torch.compiler.reset()
    assert graphs


def test_an_active_dropout_stays_outside_and_draws_the_same_numbers():
    model, x = randomize_module(PreNorm()), torch.randn(SHAPE)
    patched, layouts = make_patched_copy(model)[0], []
    with observe_launches(layouts.append):
        torch.manual_seed(1)
        actual = patched(x)
    torch.manual_seed(1)
    assert_all_close(actual, model(x))
    assert list_operators(patched, x).count("aten::add") == 1 and len(layouts) == 1


def test_an_inactive_dropout_is_called_only_if_it_has_a_hook():
    model, x = randomize_module(PreNorm()).eval(), torch.randn(SHAPE)
    patched, _ = make_patched_copy(model)
    patched(x)
    with torch.profiler.profile() as profile:
        patched(x)
    assert "aten::dropout" not in [event.name for event in profile.events()]
    for each in (patched, model):
        each.drop.register_forward_hook(lambda module, arguments, output: 2 * output)
    assert_all_close(patched(x), model(x))
    assert list_operators(patched, x).count("aten::add") == 1


class Conditional(Block):
    def forward(self, x, is_gated):
        if is_gated:
            gate = self.mixer(x)
        y = self.norm(x)
        if is_gated:
            y = y * gate
        return F.relu(y)


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_variable_may_be_unbound_in_a_branch_that_is_not_taken(is_gated):
    model, x = randomize_module(Conditional()), torch.randn(SHAPE)
    with torch.no_grad(), record_launches() as launches:
        assert_all_close(make_patched_copy(model)[0](x, is_gated), model(x, is_gated))
    assert launches == [["mul", "relu"] if is_gated else []]


class Releasing(Block):
    def forward(self, x, observe):
        y = self.mixer(x)
        reference = weakref.ref(y)
        y = x + y
        y = self.mlp(self.norm(y))
        return observe(reference)


def test_a_dead_tensor_is_freed_as_early_as_without_patch():
    patched, report = make_patched_copy(Releasing())
    with torch.no_grad():
        patched(x := torch.randn(SHAPE), lambda _: gc.collect())
        assert patched(x, lambda reference: reference() is None) and report.fused


def test_a_first_call_leaves_no_cycle_that_keeps_the_block_alive():
    patched, _ = make_patched_copy(type("NewBlock", (PreNorm,), {})().eval())
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # no automatic collection
    try:
        patched(torch.randn(SHAPE))
        reference = weakref.ref(patched.norm)
        del patched
        assert reference() is None
    finally:
        gc.set_threshold(*thresholds)


def test_the_report_names_a_method_without_source():
    namespace = {}
    exec("def forward(self, x): return self.norm(x).relu()", namespace)
    report = pt.patch(type("Generated", (Block,), {"forward": namespace["forward"]})())
    assert report.unfused == {"norm": "the source of forward is missing or has changed"}


class ConvolutionBlock(nn.Module):
    def __init__(self, norm_class):
        super().__init__()
        self.first, self.last = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm = norm_class(2, 8)

    def forward(self, x, embedding):
        x = self.first(x) + embedding[:, :, None, None]
        return self.last(F.silu(self.norm(x)))


@pytest.mark.parametrize("norm_class", [nn.GroupNorm, pt.GroupNorm])
def test_only_convolutions_run_beside_a_channels_last_group_norm(norm_class, device):
    model = randomize_module(ConvolutionBlock(norm_class))
    model.to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 8, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    patched, inputs = make_patched_copy(model)[0], (x, torch.randn(2, 8, device=device))
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual, expected = patched(*inputs), model(*inputs)
        assert list_operators(patched, *inputs) == ["aten::conv2d"] * 2
    assert_all_close(actual, expected)
    assert actual.stride() == expected.stride()


def build_decoder_layer(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "head_dim": HEAD_WIDTH}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1, vocab_size=8
    )
    layer = getattr(transformers, f"{family}Model")(config).layers[0]
    x, tables = make_attention_inputs()
    tables = tuple(table[None] for table in tables)
    return layer, lambda layer: layer(x, position_embeddings=tables, attention_mask=None)


def build_flux_block():
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    (image, _), (text, _), (_, tables) = map(make_attention_inputs, (7, 4, 11))
    inputs = image, text, torch.randn(2, WIDTH), tables
    return flux.FluxTransformerBlock(WIDTH, 2, HEAD_WIDTH), lambda block: block(*inputs)


def build_wan_block():
    wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")
    block = wan.WanTransformerBlock(WIDTH, 32, 2, cross_attn_norm=True)
    tables = tuple(table[None, :, None] for table in make_attention_inputs()[1])
    inputs = torch.randn(SHAPE), torch.randn(2, 3, WIDTH), torch.randn(2, 6, WIDTH), tables
    return block, lambda block: block(*inputs)


@pytest.mark.parametrize(
    ("build", "multiplication_count", "addition_count"),
    [
        (lambda: build_decoder_layer("Qwen3"), 1, 1),  # the MLP's gate; the last residual
        (lambda: build_decoder_layer("Gemma3Text"), 1, 0),
        (build_flux_block, 2, 2),  # the last gated residual of each stream
        (build_wan_block, 1, 2),  # the last gated residual; the modulation table
    ],
    ids=["qwen3", "gemma3", "flux", "wan"],
)
def test_a_library_block_keeps_only_the_arithmetic_that_touches_no_norm(
    build, multiplication_count, addition_count
):
    block, run_block = build()
    patched, _ = make_patched_copy(randomize_module(block).eval())
    with torch.no_grad():
        assert_all_close(run_block(patched), run_block(block))
        operators = list_operators(run_block, patched)
    assert operators.count("aten::mul") == multiplication_count
    assert operators.count("aten::add") == addition_count
