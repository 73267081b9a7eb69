"""Checks what must agree across ranks, and what must differ."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from preflight.invariants.facts import generalised
from preflight.invariants.invariant import Invariant, Problem, Streaks, listed
from preflight.invariants.rank_states import RankState, RankStates
from preflight.model.finding import Status
from preflight.model.hostlist import name_ranks
from preflight.model.topic import TopicSettings


def minority_ranks(values: Mapping[int, object]) -> set[int]:
    """Returns the ranks that differ from the majority, or all ranks if there is no majority."""
    value, holders = Counter(values.values()).most_common(1)[0]
    return {rank for rank in values if values[rank] != value or 2 * holders <= len(values)}


def _same_model_everywhere(shares: list[RankState]) -> bool:
    """Says whether every rank entered the step with the same model."""
    models = {tuple((name, copy.before) for name, copy in state.parameters.items()) for state in shares}
    return len(models) == 1


def _presumed_replicas(shares: list[RankState]) -> set[str]:
    """Returns the parameters that look like replicas although no wrapper says so.

    These are all parameters of a model that began the same on every rank or, beside DTensors, each plain
    tensor that did. In hand-written parallelism equal values prove nothing, since every shard of a bias
    begins at zero. There the gradients must have been the same as well.
    """
    ours = shares[0].parameters
    if _same_model_everywhere(shares):
        return set(ours)
    declared = any(copy.group is not None for copy in ours.values())
    presumed = set()
    for name, copy in ours.items():
        copies = [state.parameters.get(name) for state in shares]
        began_alike = all(each and each.before == copy.before for each in copies)
        same_gradient = copy.raw_gradient and all(x and x.raw_gradient == copy.raw_gradient for x in copies)
        if began_alike and (declared or same_gradient):
            presumed.add(name)
    return presumed


class ReplicaDrift(Invariant):
    """Replicas of a parameter hold the same values on every rank.

    Calling `ddp.module` in place of `ddp`, staying in `no_sync()`, or clipping differently by rank leaves
    each rank training a model of its own, and the checkpoint holds only one of them. Replicas are those that
    DDP, FSDP or a DTensor's placement declares, and any model that began the same on all ranks.

    Fix: run the forward pass through the wrapper, and treat the gradients the same on every rank.
    """

    id = "training.replica_drift"
    holds = "Replicas held the same values on every rank"
    needs = "No parameter has replicas on several ranks"
    follows = ("training.non_finite", "training.reinitialised")

    def __init__(self, settings: TopicSettings | None = None) -> None:
        super().__init__(settings)
        # The parameters that no wrapper declares as replicas, and that look like replicas all the same.
        self._presumed: set[str] | None = None
        self._agreed = 0

    def compare(self, states: RankStates) -> None:
        shares = states.shares
        if self._presumed is None:
            self._presumed = _presumed_replicas(shares)
        groups: defaultdict[tuple[str, str | None], dict[int, RankState]] = defaultdict(dict)
        for state in shares:
            for name, copy in state.parameters.items():
                if copy.group is not None or name in self._presumed:
                    groups[name, copy.group][state.rank] = state
        self.checked |= any(len(members) > 1 for members in groups.values())
        drifted = {
            key: odd
            for key, members in groups.items()
            if (
                odd := minority_ranks(
                    {rank: state.parameters[key[0]].after for rank, state in members.items()}
                )
            )
        }
        if not drifted:
            # Local SGD lets its replicas diverge, and then averages them.
            self.withdraw()
            self._agreed += 1
            return
        name, group = next(iter(drifted))
        ranks = set().union(*drifted.values())
        cause, fix = _cause(name, list(groups[name, group].values()), states.parted_at)
        self.found(
            Problem(
                message=f"The replicas of {listed(name for name, _ in drifted)} drifted apart on "
                f"{name_ranks(ranks)}: {cause}",
                fix=fix,
                status=Status.FAIL if group is not None or self._agreed > 1 else Status.WARN,
                step=states.parted_at or states.number,
                ranks=tuple(sorted(ranks)),
                suppressible=tuple(sorted({generalised(name) for name, _ in drifted})),
            )
        )


def _lost_gradients(shares: list[RankState], parted_at: int | None) -> tuple[str, str] | None:
    """Explains replicas that were updated with other gradients in one step, and alike again afterwards."""
    norms = {state.rank: dict(state.gradient_norms) for state in shares}
    steps = sorted(set.intersection(*map(set, norms.values())))
    differing = [step for step in steps if len({each[step] for each in norms.values()}) > 1]
    if not differing:
        return None
    fix = "Check the all-reduce of the gradients, and anything that writes to them before the step"
    if zeroed := [rank for rank, each in norms.items() if each[differing[0]] == 0]:
        where = name_ranks(zeroed)
        return (
            f"at step {differing[0]} the gradients were zero on {where} only, as after a lost all-reduce",
            fix,
        )
    if parted_at and steps[-1] not in differing:
        return f"their gradients differed at step {differing[0]}, as after a lost or faulty all-reduce", fix
    return None


def _cause(name: str, shares: list[RankState], parted_at: int | None) -> tuple[str, str]:
    copies = [state.parameters[name] for state in shares]
    if bypassed := next((state.bypassed for state in shares if state.bypassed), None):
        return (
            f"{bypassed} is called directly, bypassing DistributedDataParallel",
            "Call the DDP wrapper, not its .module, in the training step",
        )
    if len({state.rates for state in shares}) > 1:
        return "the learning rate differs by rank", "Step the scheduler on every rank"
    clipping = [state.rank for state in shares if state.clips]
    if 0 < len(clipping) < len(shares):
        return (
            f"gradients are clipped only on {name_ranks(clipping)}",
            "Clip on every rank, with one threshold",
        )
    if cause := _lost_gradients(shares, parted_at):
        return cause
    gradients_agree = len({copy.gradient for copy in copies}) == 1
    if len({copy.before for copy in copies}) > 1 and (gradients_agree or not parted_at):
        return "they differed before the update", "Initialise, load and change weights alike on every rank"
    if gradients_agree:
        return "their gradients agree, but the updates differ", "Give every rank the same optimizer and state"
    if copies[0].raw_gradient and len({copy.raw_gradient for copy in copies}) == 1:
        return (
            "their gradients agreed after backward, and were then clipped or scaled differently by rank",
            "Clip the gradients of replicated parameters on every rank, with the same global norm",
        )
    if clipping:
        return (
            "their gradients differ, so clipping differs by rank or the gradients are not averaged",
            "Clip on every rank with one threshold and the global norm, and leave no_sync() before the step",
        )
    return (
        "their gradients differ at the update",
        "Average the gradients (wrap the model in DDP, and leave no_sync() for the last backward), and clip "
        "or scale them alike on every rank",
    )


class SameData(Invariant):
    """Data-parallel ranks train on different batches.

    Without a `DistributedSampler`, or with one seed for every rank's data, N ranks do the work of one and
    the effective batch is N times smaller than planned. Tensor-parallel ranks rightly share a batch.

    Fix: give the loader a `DistributedSampler`, or offset the data's seed or shard by the global rank.
    """

    id = "training.same_data"
    holds = "Data-parallel ranks trained on different batches"
    needs = "The run has one rank, or its ranks were not compared"

    def __init__(self, settings: TopicSettings | None = None) -> None:
        super().__init__(settings)
        self._streaks = Streaks()

    def compare(self, states: RankStates) -> None:
        shares = states.shares
        # Ranks that communicate inside the model split one batch, as in tensor or context parallelism.
        split = any(state.communicates for state in shares)
        unwrapped = len(shares) if _same_model_everywhere(shares) and not split else 1
        expected = min(state.data_parallel or unwrapped for state in shares)
        if expected < 2:
            self.needs = (
                "No wrapper declares data-parallel ranks, and the ranks seem to split one model or batch"
            )
            return
        if not all(state.batch for state in shares):
            self.needs = "No module was seen to be given a batch"
            return
        self.checked = True
        # Without noise, ranks that do the same work have the same loss.
        # Others each take a part of the batch.
        losses = {state.rank: (state.values or {}).get("the loss") for state in shares}
        noisy = any(state.drops for state in shares) or len({state.random_state for state in shares}) > 1
        work = {state.rank: (state.batch, None if noisy else losses[state.rank]) for state in shares}
        batches = Counter(work.values())
        if first := self._streaks.since(None, len(batches) < expected, states.number):
            ranks = tuple(state.rank for state in shares if batches[work[state.rank]] > 1)
            self.found(
                Problem(
                    message=f"The same data goes to {name_ranks(ranks)}: {expected} data-parallel ranks "
                    f"train on {len(batches)} distinct {'batch' if len(batches) == 1 else 'batches'}",
                    fix="Give the loader a DistributedSampler, or offset the data's seed by the global rank",
                    status=Status.WARN if split and len(set(losses.values())) > 1 else Status.FAIL,
                    step=first,
                    ranks=ranks,
                    suppressible=("batch",),
                )
            )
