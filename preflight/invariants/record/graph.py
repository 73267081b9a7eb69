"""Reads the autograd graph behind a loss, which shows how it was computed in whatever style."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

# Enough to get from a scaled loss down to the model's output.
NEAR_THE_LOSS = 8

RESHAPES = {
    *("view", "unsafe_view", "reshape_alias", "transpose", "t", "permute", "clone", "to_copy", "slice"),
    *("select", "squeeze", "unsqueeze", "alias", "index", "as_strided", "contiguous"),
}
_LOSSES = {
    "log_softmax": ("softmax", "cross_entropy"),
    "nll_loss": ("softmax", "nll_loss"),
    "nll_loss2_d": ("softmax", "nll_loss"),
    "binary_cross_entropy_with_logits": ("sigmoid", "binary_cross_entropy_with_logits"),
}


@lru_cache(maxsize=4096)
def _spelled(class_name: str) -> str:
    """Turns `LogSoftmaxBackward0` into `log_softmax`."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", class_name)).lower()


def operation(node: object) -> str:
    return _spelled(type(node).__name__)


def shows_saved_tensors() -> bool:
    """Says whether this torch lets a node's tensors be read safely. 2.4 does not, nor does it show shapes."""
    return hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


def shape_of(node: Any) -> tuple[int, ...]:
    """Returns the shape of the node's first result in the forward pass."""
    try:
        return tuple(node._input_metadata[0].shape)
    except (AttributeError, IndexError, RuntimeError):
        return (0,)


def size_of(node: Any) -> int:
    return math.prod(shape_of(node))


def saved(node: Any, name: str) -> Tensor | None:
    """Returns a tensor that the node saved, unless reading it would recompute or fetch it."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is None or getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        tensor = getattr(node, f"_saved_{name}")
    except RuntimeError:
        # It was freed or overwritten, which the backward pass will tell the script.
        return None
    return tensor if type(tensor) is Tensor else None


def signed(number: int) -> int:
    """Undoes the conversion to unsigned that torch applies to a node's saved integers."""
    return number - 2**64 if number >= 2**63 else number


def source_of(node: Any) -> Any:
    """Returns the node that made this one's first input, passing over changes of shape."""
    source = node.next_functions[0][0]
    while source is not None and operation(source) in RESHAPES:
        source = source.next_functions[0][0]
    return source


def nodes_behind(tensors: Iterable[Tensor], limit: int | None = None) -> Iterator[Any]:
    """Yields the autograd nodes behind the tensors, nearest first."""
    queue: deque[Any] = deque(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)
    seen, given = set(queue), 0
    while queue and given != limit:
        node = queue.popleft()
        given += 1
        yield node
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                queue.append(source)


def leaves(nodes: Iterable[Any]) -> set[int]:
    """Returns the ids of the tensors in which these nodes leave gradients."""
    return {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}


def double_activation(nodes: Iterable[Any]) -> str | None:
    """Returns `activation>loss` if a loss is fed by an activation that it would apply itself."""
    by_hand = False
    for node in nodes:
        # A focal loss picks probabilities with `nll_loss`, and goes on to compute with them.
        by_hand |= (name := operation(node)) in ("log", "pow", "rsub")
        pair = _LOSSES.get(name)
        if pair and not (by_hand and pair[1] == "nll_loss") and operation(source_of(node)) == pair[0]:
            return ">".join(pair)
    return None


def nodes_since(nodes: Iterable[Any], sequence_number: int) -> list[Any]:
    """Returns the nodes that were made since autograd's counter had that value."""
    later = (node for node in nodes if node._sequence_nr() >= sequence_number)
    return [node for node in later if operation(node) != "accumulate_grad"]


def operations_of(nodes: Iterable[Any]) -> tuple[str, ...]:
    """Returns what the nodes computed, except changes of shape."""
    return tuple(sorted(set(map(operation, nodes)) - RESHAPES))
