"""ONNX Runtime on the CPU: forward, f32, dense and channels first, for the named fusions."""

from functools import partial

import numpy as np
import torch

from .tensors import EPS, Implementation, as_numpy, make_output_tensor

_OPSET, _IR_VERSION = 23, 11


def list_implementations(case, device):
    is_dense = case.layout == "first" and case.view in ("", "offset")
    is_supported = case.dtype == case.result_dtype == "f32" and not (
        case.chain or case.has_gradients
    )
    if case.fusion == "residual":
        is_supported = is_supported and case.is_row_norm and len(case.shape) <= 3
    if device != "cpu" or not (is_dense and is_supported and case.has_plain_norm):
        return {}
    return {
        "onnx": Implementation(
            partial(_bind_session, case), allocates=False, thread_pool="ONNX Runtime"
        )
    }


def _build_nodes(case):
    """Return each node as (operator, inputs, outputs, attributes). The last node produces y."""
    affine = ["weight"] if case.kind == "rms" else ["weight", "bias"]
    eps = {"epsilon": EPS}
    if case.fusion == "residual":
        name = f"Skip{'Simplified' * (case.kind == 'rms')}LayerNormalization"
        extension = eps | {"domain": "com.microsoft"}
        return [(name, ["x", "operand0", *affine], ["y", "", "", "sum"], extension)]
    if case.kind == "batch":
        training = case.direction != "inference"
        outputs = ["n", *["new_mean", "new_variance"] * training]
        inputs = ["x", *affine, "mean", "variance"]
        nodes = [("BatchNormalization", inputs, outputs, eps | {"training_mode": int(training)})]
    elif case.kind == "group":
        nodes = [("GroupNormalization", ["x", *affine], ["n"], eps | {"num_groups": case.groups})]
    else:
        name = "RMSNormalization" if case.kind == "rms" else "LayerNormalization"
        nodes = [(name, ["x", *affine], ["n"], eps)]
    post_nodes = {
        "plain": [],
        "silu": [("Sigmoid", ["n"], ["t"]), ("Mul", ["n", "t"], ["y"])],
        "relu": [("Relu", ["n"], ["y"])],
        "add_relu": [("Add", ["n", "operand0"], ["t"]), ("Relu", ["t"], ["y"])],
        "modulate": [("Mul", ["n", "operand0"], ["t"]), ("Add", ["t", "operand1"], ["y"])],
    }[case.fusion]
    if not post_nodes:
        nodes[0][2][0] = "y"
    return nodes + [(*node, {}) for node in post_nodes]


def _bind_session(case, inputs):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def declare_tensors(tensors):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, t.shape) for n, t in tensors]

    graph_inputs = [("x", inputs.x), *((f"operand{i}", t) for i, t in enumerate(inputs.operands))]
    names = ("y", "sum") if case.fusion == "residual" else ("y",)
    results = [(name, make_output_tensor(case, inputs)) for name in names]
    constants = zip(
        ("weight", "bias", "mean", "variance"),
        (*inputs.grad_inputs[1:3], *inputs.constants),
        strict=False,
    )
    graph = helper.make_graph(
        [helper.make_node(*node, **attributes) for *node, attributes in _build_nodes(case)],
        "norm",
        declare_tensors(graph_inputs),
        declare_tensors(results),
        [numpy_helper.from_array(as_numpy(t), name) for name, t in constants if t is not None],
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Threads spin between calls, but not for the default 50 ms, which would delay the other peers.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, graph_inputs), (binding.bind_output, results)):
        for name, tensor in tensors:
            bind(name, "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr())

    def run_session(outputs=tuple(tensor for _, tensor in results), keep_alive=inputs):
        session.run_with_iobinding(binding)
        return outputs

    return run_session
