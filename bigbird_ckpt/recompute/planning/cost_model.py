"""Predicting a step's memory and time from the costs of its blocks and of the rest."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from bigbird_ckpt.recompute.blocks.schedule import Group, LayerPlan, Node, Step, indices
from bigbird_ckpt.recompute.planning.calibration import IN_GROUP, Cost

Choice = TypeVar("Choice")
IMPOSSIBLE = Cost(0, 2**62, math.inf, follows_plan=False)


class HeldTensor(NamedTuple):
    """Memory that a step holds: the layer that it belongs to, what it is, and its bytes."""

    layer: str
    description: str
    size: int

    def __str__(self) -> str:
        return f"{self.size / 2**20:,.1f} MiB  {self.layer}: {self.description}"


class SavedInput(NamedTuple):
    """A tensor that blocks read, filed under the first of them.

    Attributes:
        producer: The number of the block that makes it, or -1 if none does.
        last_reader: The number of the last block that reads it. Later ops count as one more.
    """

    tensor: HeldTensor
    producer: int
    last_reader: int


@dataclasses.dataclass(frozen=True)
class BlockCosts:
    """One call of a block in a step.

    Attributes:
        under: Gives its cost under a plan. Equal blocks share this function, which measures once.
        inputs: The tensors that it is the first block to read.
        stack: The same for the calls of one stack.
        joins: Whether a group may hold it together with the block before it.
        around: What the rest of the step holds while it runs, the gradients so far included.
        before: What the rest holds at its most, while only the earlier blocks hold anything.
        gradients: The bytes of its weights' gradients.
        batch: The size of its first input's first axis.
        incoming: The bytes of its results' gradients.
        may_tile: Whether tiles are worth trying.
        normalizes: Whether it takes statistics of the batch.
        spatial_shapes: If those would be tiles of space or time, the shapes of its inputs.
    """

    name: str
    under: Callable[[LayerPlan], Cost]
    inputs: Sequence[SavedInput] = ()
    stack: int = 0
    joins: bool = True
    around: Sequence[HeldTensor] = ()
    before: Sequence[HeldTensor] = ()
    gradients: int = 0
    batch: int = 1
    incoming: int = 0
    may_tile: bool = True
    normalizes: bool = False
    spatial_shapes: tuple[tuple[int, ...], ...] | None = None

    def __post_init__(self) -> None:
        sizes = {name: total_size(getattr(self, name)) for name in ("around", "before")}
        sizes["inputs"] = total_size([saved.tensor for saved in self.inputs])
        object.__setattr__(self, "_sizes", sizes)

    def bytes_of(self, field: str) -> int:
        """Returns the total size of `inputs`, `around` or `before`."""
        return vars(self)["_sizes"][field]


def total_size(tensors: Sequence[HeldTensor]) -> int:
    """Adds up the bytes."""
    return sum(tensor.size for tensor in tensors)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A training step at one input size.

    Attributes:
        blocks: In the order of the forward pass.
        head: What the rest holds at its most while all blocks hold theirs: the head and the loss.
        gradients: The bytes of the gradients that the step ends with.
        seconds: An estimate of the time that all but the blocks take.
        ranks: The number of ranks among which the input of an offloaded region is spread.
        releases_gradients: Whether each block's gradients are freed as its backward pass ends.
        schedule: How the blocks were asked to run when the step was traced.
        notes: Sentences on what the tiles that have been costed so far would hold whole.
        varying: The most bytes of all that its blocks make in shapes which depend on the data.
    """

    blocks: Sequence[BlockCosts]
    head: Sequence[HeldTensor] = ()
    gradients: int = 0
    seconds: float = 0
    ranks: int = 1
    releases_gradients: bool = False
    schedule: Sequence[Node] = ()
    notes: Sequence[str] = ()
    varying: int = 0

    def kept_by_group(self, first: int, last: int) -> list[HeldTensor]:
        """Lists what a group of blocks keeps: its inputs, and what it makes for later readers."""
        saved = (x for block in self.blocks[first : last + 1] for x in block.inputs)
        return [x.tensor for x in saved if x.producer < first or x.last_reader > last]

    def cost(self, index: int, plan: LayerPlan) -> Cost:
        """Returns a block's cost under a plan. Offloading does not change it."""
        plan = dataclasses.replace(plan, offload=False) if plan.offload else plan
        return self.blocks[index].under(plan)

    def kept_by_block(self, index: int, plan: LayerPlan) -> float:
        """Returns what a block holds between its two passes, with the inputs that it saves.

        A plain block lets go of an input that neither its own gradient nor the maker's needs.
        """
        block, cost = self.blocks[index], self.cost(index, plan)
        saved = block.bytes_of("inputs")
        if plan.granularity in (None, IN_GROUP.granularity) and not cost.reads_inputs:
            for x in (x for x in block.inputs if x.last_reader == index and x.producer >= 0):
                saved -= 0 if self.cost(x.producer, plan).reads_outputs else x.tensor.size
        return saved / (self.ranks if plan.offload else 1) + cost.kept

    def working_bytes(self, index: int, plan: LayerPlan) -> float:
        """Returns the most that a block holds besides its inputs.

        A replay begins by copying its inputs. Where the block is an input's only reader, that copy
        takes the input's place.
        """
        block, peak = self.blocks[index], self.cost(index, plan).peak
        if plan.granularity != "full" or plan.micro_batch_size or plan.offload:
            return peak
        return max(peak - total_size([x.tensor for x in block.inputs if x.last_reader == index]), 0)

    def copied_by_group(self, first: int, last: int) -> list[HeldTensor]:
        """Lists the copies that a group's replay makes of inputs that an earlier block holds."""
        saved = (x for block in self.blocks[:first] for x in block.inputs)
        return [x.tensor for x in saved if first <= x.last_reader <= last]

    def waiting_bytes(self, index: int, last: int | None) -> int:
        """Returns how far the gradients that wait for a group exceed those at one of its blocks.

        They are held while the replay runs that block. The group ends at `last`, if there is one.
        """
        if last is None or self.releases_gradients:
            return 0
        own, group = (self.blocks[at] for at in (index, last))
        more = group.bytes_of("around") + group.incoming - own.bytes_of("around") - own.incoming
        return max(more, 0)

    def replay_seconds(self, first: int, last: int) -> float:
        """Returns the time that a group of blocks takes to run forward once more.

        A forward pass is a third of both plain passes. Of the last block, TensorFlow repeats only
        what its gradient needs, as it does if that block is recomputed alone.
        """
        plain = [block.under(LayerPlan()).seconds for block in self.blocks[first : last + 1]]
        alone = self.blocks[last].under(LayerPlan("full")).seconds - plain[-1]
        return sum(plain[:-1]) / 3 + min(max(alone, 0), plain[-1] / 3)


@dataclasses.dataclass(frozen=True)
class Prediction(Generic[Choice]):
    """A way to run a step, with the step memory in bytes and the step time that it should take.

    Attributes:
        choice: A policy, or the schedule of all blocks.
        measured: The step memory that a trial of the whole step took, if there was one.
    """

    choice: Choice
    memory: int
    seconds: float
    measured: int | None = None


class _Moment(NamedTuple):
    """A time in the step at which its memory may peak."""

    size: float
    holders: tuple[Node, ...]  # the nodes that keep something for their backward pass
    running: Step | None
    rest: Sequence[HeldTensor]
    replayed: Sequence[HeldTensor] = ()  # what is held because groups are being replayed


def _kept(workload: Workload, node: Node) -> float:
    if isinstance(node, Group):
        members = indices(node)
        saved = total_size(workload.kept_by_group(members[0], members[-1]))
        return saved / (workload.ranks if node.offload else 1)
    return workload.kept_by_block(node.index, node.plan)


def as_run(plan: LayerPlan, is_in_group: bool) -> LayerPlan:
    """Returns the plan by which to look a block's cost up."""
    return IN_GROUP if is_in_group and plan.granularity is None else plan


def _moments(
    workload: Workload,
    nodes: Sequence[Node],
    held: float = 0,
    holders: tuple[Node, ...] = (),
    replayed: Sequence[HeldTensor] = (),
    group_end: int | None = None,
) -> Iterator[_Moment]:
    """`replayed` is what the replays of the groups around these nodes hold."""
    for node in nodes:
        if isinstance(node, Step):
            node = Step(node.index, as_run(node.plan, group_end is not None))
        first, last = indices(node)[0], indices(node)[-1]
        block = workload.blocks[first]
        waiting = workload.waiting_bytes(last, group_end)
        beside = [*replayed, HeldTensor(block.name, "gradients that wait for its group", waiting)]
        if isinstance(node, Group):
            beside += workload.copied_by_group(first, last)
            yield from _moments(workload, node.nodes, held, holders, beside, last)
        else:
            later = workload.blocks[first + 1 :] if workload.releases_gradients else ()
            base = held - sum(other.gradients for other in later)
            freed = block.gradients * workload.releases_gradients
            size = base + total_size(replayed) + block.bytes_of("before") - freed
            yield _Moment(size, holders, None, block.before, replayed)
            size = base + total_size(beside) + block.bytes_of("around") + block.bytes_of("inputs")
            size += workload.working_bytes(first, node.plan)
            yield _Moment(size, holders, node, block.around, beside)
        held, holders = held + _kept(workload, node), (*holders, node)


def _peak(workload: Workload, nodes: Sequence[Node]) -> _Moment:
    held = kept_bytes(workload, nodes) + total_size(workload.head)
    moments = [*_moments(workload, nodes), _Moment(held, tuple(nodes), None, workload.head)]
    return max(moments, key=lambda moment: moment.size)


def _seconds(workload: Workload, node: Node) -> float:
    if isinstance(node, Step):
        return workload.cost(node.index, node.plan).seconds
    again = workload.replay_seconds(indices(node)[0], indices(node)[-1])
    return again + sum(_seconds(workload, inner) for inner in node.nodes)


def kept_bytes(workload: Workload, nodes: Sequence[Node]) -> int:
    """Returns what the blocks hold between the two passes."""
    return round(sum(_kept(workload, node) for node in nodes))


def predict(workload: Workload, nodes: Sequence[Node], choice: Choice) -> Prediction[Choice]:
    """Predicts a step whose blocks follow a schedule. Offloading gets no credit.

    Step memory is the peak, less what was held before and less the gradients that it ends with.
    """
    gradients = 0 if workload.releases_gradients else workload.gradients
    memory = round(max(_peak(workload, nodes).size - gradients, 0))
    return Prediction(choice, memory, workload.seconds + sum(_seconds(workload, n) for n in nodes))


def held_at_peak(workload: Workload, nodes: Sequence[Node]) -> list[HeldTensor]:
    """Lists what a step holds at its predicted peak, the largest first."""
    moment = _peak(workload, nodes)
    held = [*moment.rest, *moment.replayed]
    for node in (*moment.holders, *filter(None, [moment.running])):
        if isinstance(node, Group):
            held += workload.kept_by_group(indices(node)[0], indices(node)[-1])
            continue
        block, cost = workload.blocks[node.index], workload.cost(node.index, node.plan)
        if node is moment.running or workload.kept_by_block(node.index, node.plan) > cost.kept:
            held += [saved.tensor for saved in block.inputs]
        if node is moment.running:
            working = round(workload.working_bytes(node.index, node.plan))
            held.append(HeldTensor(block.name, "the tensors of its two passes", working))
        else:
            held.append(HeldTensor(block.name, "kept for its backward pass", round(cost.kept)))
    return sorted((x for x in held if x.size), key=lambda tensor: -tensor.size)
