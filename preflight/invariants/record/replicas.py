"""Works out which ranks should hold the same values of a parameter, and records this rank's state."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.nn import Module

from preflight.invariants.facts import model_of
from preflight.invariants.rank_states import RankState, Replica
from preflight.invariants.record.inventory import Entry, is_a
from preflight.invariants.record.summaries import digest, fingerprints, random_state, sketches
from preflight.invariants.record.tracker import is_zero
from preflight.invariants.record.updates import UpdateRecord


def rank_state(
    rank: int, entries: dict[int, Entry], update: UpdateRecord, called: set[int], raw: dict[int, bytes]
) -> RankState:
    """Records the state just after an update.

    `called` has the ids of the modules that ran to train, and `raw` the gradients that backward left.
    """
    stepped = dict(zip(update.tracker.ids, update.before.rows(), strict=True))
    mastered = update.tracker.mastered
    # Only what is trained: an average of the weights may be kept on one rank alone.
    trained = {
        key: entry
        for key, entry in entries.items()
        if entry.tensor.requires_grad
        and (key in stepped or entry.wrappers or model_of(entry.name) in mastered)
    }
    # Master weights are often sharded, and the model that they are copied to shows what must agree.
    entries = {key: entry for key, entry in trained.items() if entry.owners or not mastered}
    tensors = [entry.tensor for entry in entries.values()]
    gradients = sketches([tensor.grad if id(tensor) in stepped else None for tensor in tensors])
    columns = zip(sketches(tensors).rows(), fingerprints(tensors).rows(), gradients.rows(), strict=True)
    state = RankState(rank, random_state=digest(random_state(tensors[0].device)) if tensors else None)
    state.rates = tuple(float(rate) for rate in update.group_rates() if rate is not None)
    groups = _Groups(rank)
    for (key, entry), (now, whole, gradient) in zip(entries.items(), columns, strict=True):
        if whole:
            state.parameters[entry.name] = Replica(
                digest(stepped.get(key, now)), digest(whole), digest(gradient), groups.of(entry)
            )
            state.parameters[entry.name].raw_gradient = (
                None if is_zero(raw.get(key, b"")) else digest(raw[key])
            )
        if entry.wrappers and (key in stepped or model_of(entry.name) in mastered):
            state.data_parallel = max(state.data_parallel or 0, _data_parallel(entry)) or None
            state.bypassed = state.bypassed or _bypassed(entry, called)
    return state


def declared_data_parallel(models: Sequence[Module]) -> int | None:
    """Returns the number of data-parallel ranks that a DeepSpeed engine or Megatron's wrapper declares."""
    for model in models:
        if is_a(model, "DeepSpeedEngine") and isinstance(size := vars(model).get("dp_world_size"), int):
            return size
        if is_a(model, "_BaseDataParallel") and (group := vars(model).get("dp_group")) is not None:
            return int(group.size())
    return None


def _bypassed(entry: Entry, called: set[int]) -> str | None:
    for wrapper in entry.wrappers:
        skipped = is_a(wrapper, "DistributedDataParallel") and id(wrapper) not in called
        if skipped and not called.isdisjoint(map(id, wrapper.modules())):
            return model_of(entry.name)
    return None


def _data_parallel(entry: Entry) -> int:
    wrapper: Any
    for wrapper in entry.wrappers:
        if is_a(wrapper, "DistributedDataParallel", "FullyShardedDataParallel"):
            across = getattr(wrapper, "_inter_node_pg", None)
            return int(wrapper.process_group.size() * (across.size() if across else 1))
        if is_a(wrapper, "FSDPModule") and (mesh := getattr(entry.tensor, "device_mesh", None)):
            # FSDP's dimensions come first. A replicated one is followed by the sharded one.
            hybrid = mesh.ndim > 1 and getattr(entry.tensor, "placements")[0].is_replicate()  # noqa: B009
            return int(mesh.size(0) * (mesh.size(1) if hybrid else 1))
    return 0


class _Groups:
    """Names a group of replicas by its lowest rank."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lowest: dict[object, int] = {}

    def of(self, entry: Entry) -> str | None:
        tensor: Any = entry.tensor
        wrapper: Any
        for wrapper in reversed(entry.wrappers):
            if is_a(wrapper, "FullyShardedDataParallel"):
                whole = wrapper.sharding_strategy.name == "NO_SHARD"
                return self._of_group(wrapper.process_group if whole else vars(wrapper).get("_inter_node_pg"))
            if is_a(wrapper, "DistributedDataParallel"):
                ignored = entry.name.partition(".")[2] in wrapper.parameters_to_ignore
                return self._of_group(None if ignored else wrapper.process_group)
        if is_a(tensor, "DTensor"):
            return self._of_mesh(tensor.device_mesh, tensor.placements)
        return None

    def _of_group(self, group: dist.ProcessGroup | None) -> str:
        if group is not None and group not in self._lowest:
            self._lowest[group] = min(dist.get_process_group_ranks(group))
        return str(self._lowest.get(group, self._rank))

    def _of_mesh(self, mesh: Any, placements: Any) -> str:
        key = (id(mesh), placements)
        if key not in self._lowest:
            here = zip(mesh.get_coordinate(), placements, strict=True)
            corner = tuple(0 if placement.is_replicate() else place for place, placement in here)
            self._lowest[key] = int(mesh.mesh[corner])
        return str(self._lowest[key])
