"""Annotations for TorchDynamo that do not import PyTorch."""


def mark_dynamo_constant[F](function: F) -> F:
    """Apply `torch.compiler.assume_constant_result` to `function`.

    Dynamo then calls `function` eagerly while it traces, and uses the result as a constant.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
