"""Fixtures of the tests of the PyTorch front end."""

import gc

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    # TensorFloat-32 convolutions would turn a last-bit difference into one of 1e-3.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def accept_small_norms():
    """Let Inductor's pass use kernels at the tests' sizes, until `undo` of the result."""
    pytest.importorskip("torch")
    module_name = "primkey.primitives.torch.matching.compiled.profitability"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(f"{module_name}.MIN_ELEMENT_COUNT", 0)
        yield monkeypatch


@pytest.fixture
def compiled(accept_small_norms):
    """`torch.compile` of one whole graph, by default without code generation."""
    torch = pytest.importorskip("torch")
    yield lambda function, **options: torch.compile(
        function, **{"fullgraph": True, "backend": "aot_eager"} | options
    )
    torch.compiler.reset()


@pytest.fixture
def deferred_gc():
    """Collect garbage only after the test, and keep the thread's dispatch keys meanwhile.

    When PyTorch 2.16 compiles forward-mode AD, it leaves garbage whose destructor disables
    autograd for the thread.
    """
    torch = pytest.importorskip("torch")
    gc.disable()
    with pytest.importorskip("torch._dynamo").config.patch(run_gc_after_compile=False):
        yield
    torch.compiler.reset()
    with torch._C._PreserveDispatchKeyGuard():
        gc.collect()
    gc.enable()
