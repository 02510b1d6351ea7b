"""Fresh weights that depend on the seed alone. Each block has a seed of its own, so ranks and cores share the work."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.core.seeds import derive_seed
from devkit.models import private
from devkit.models.weights.lazy_init import PostponedWrites
from devkit.runtime.blocks import find_blocks
from devkit.runtime.runtime import Runtime
from devkit.runtime.ties import tied_names

SHARED_FROM = 2**24  # weights. Every rank draws a smaller model by itself, in a tenth of a second.
_MOST_AHEAD = 2**30  # weights: 4 GiB of host memory

Weights = Iterator[tuple[str, torch.Tensor]]
Finish = Callable[[], dict[str, torch.Tensor]]  # waits for a unit's tensors


class IncompleteInitialisation(Exception):
    """The architecture's own initialiser leaves the named tensor unset."""


@dataclass(frozen=True)
class _Unit:
    """Modules that are initialised together: leaf by leaf would lose GPT-2's residual scaling."""

    modules: dict[str, nn.Module]
    seed: int
    tensors: dict[str, torch.Tensor]  # those that are needed of it, on the meta device

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())


def fresh_weights(
    template: PreTrainedModel,
    seed: int,
    wanted: Callable[[str], bool] = lambda name: True,
    rt: Runtime | None = None,
    *,
    keeps_all: bool = False,
) -> Weights:
    """Initialise a model on the meta device, which is used up, and yield its tensors, a tied one under its first name.

    With `rt`, every rank must read them all. Each draws its share, in host memory, and gets the rest on its device.
    Only a few blocks are drawn ahead of the caller, unless it `keeps_all` and so has no memory to save.
    """
    units = sorted(_find_units(template, seed), key=lambda unit: -unit.size)
    pool, ahead = ThreadPoolExecutor(torch.get_num_threads()), len(units) if keeps_all else _blocks_ahead(units)
    try:
        if rt is not None and rt.world_size > 1 and sum(unit.size for unit in units) >= SHARED_FROM:
            with rt.job.cpu_collectives.watchdog.resumed():  # A broken link often shows here first.
                yield from _draw_together(rt, template, units, pool, ahead)
        else:
            for finish in _started(template, [unit for unit in units if any(map(wanted, unit.tensors))], pool, ahead):
                yield from _handed_over(finish())
    finally:
        pool.shutdown(cancel_futures=True)


def fresh_buffers(template: PreTrainedModel) -> Weights:
    """The buffers that a file of weights leaves out, such as rotary frequencies."""
    for module in template.modules():
        private.mark_initialised(module, True)
    with ThreadPoolExecutor(1) as pool:
        for name, module in template.named_modules():
            unsaved = {full: at[key] for full, at, key in _slots({name: module}) if private.is_unsaved(module, key)}
            if unsaved:
                yield from _start(template, _Unit({name: module}, 0, unsaved), pool)().items()


def require_no_stray_tensors(template: nn.Module) -> None:
    """Raise for a tensor that is neither a weight nor a buffer, because only the constructor makes it."""
    for name, module in template.named_modules():
        if stray := [key for key, value in vars(module).items() if isinstance(value, torch.Tensor) and value.is_meta]:
            raise IncompleteInitialisation(f"{name}.{stray[0]}")


def _find_units(template: PreTrainedModel, seed: int) -> Iterator[_Unit]:
    """Each block, and all that is outside the blocks."""
    modules = dict(template.named_modules())
    require_no_stray_tensors(template)
    for module in modules.values():
        private.mark_initialised(module, True)
    blocks = {name: dict(block.named_modules(prefix=name)) for name, block in find_blocks(template).items()}
    in_blocks = {name for block in blocks.values() for name in block}
    outside = {name: module for name, module in modules.items() if name not in in_blocks}
    aliases = {name for _, *others in tied_names(template) for name in others}
    for unit_name, members in {"": outside, **blocks}.items():
        tensors = {name: table[key] for name, table, key in _slots(members) if name not in aliases}
        yield _Unit(members, derive_seed(seed, "weights", unit_name), tensors)


def _blocks_ahead(units: list[_Unit]) -> int:
    """One for each thread, as far as they fit."""
    block = max(units[len(units) // 2].size, 1)
    return max(min(torch.get_num_threads(), _MOST_AHEAD // block), 1)


def _draw_together(
    rt: Runtime, template: PreTrainedModel, units: list[_Unit], pool: ThreadPoolExecutor, ahead: int
) -> Weights:
    """All units' tensors, in the order in which they are due. The largest goes to the rank with the least work."""
    work, schedule = [0] * min(rt.world_size, len(units)), []
    for unit in units:
        owner = work.index(min(work))
        work[owner] += unit.size
        schedule.append((work[owner], owner, unit))
    own = _started(template, [unit for _, owner, unit in schedule if owner == rt.rank], pool, ahead)
    for _, owner, unit in sorted(schedule, key=lambda entry: entry[:2]):
        drawn, unset = {}, None
        try:
            drawn = next(own)() if owner == rt.rank else {}
        except IncompleteInitialisation as error:
            unset = str(error)
        # An initialiser may put a tensor of another shape or dtype in a slot, and a broadcast would not notice.
        replaced = {name: new.to("meta") for name, new in drawn.items() if not _is_like(new, unit.tensors[name])}
        if rt.sum(int(unset is not None or bool(replaced))):
            unset, replaced = rt.gather((unset, replaced))[owner]
        if unset is not None:
            raise IncompleteInitialisation(unset)
        for name, empty in (unit.tensors | replaced).items():
            if owner == rt.rank:
                rt.backend.broadcast(drawn[name].to(rt.device).contiguous(), owner)
                yield name, drawn.pop(name)
            else:
                yield name, _received(rt, empty, owner)


def _is_like(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


def _received(rt: Runtime, empty: torch.Tensor, owner: int) -> torch.Tensor:
    tensor = torch.empty(empty.shape, dtype=empty.dtype, device=rt.device)
    rt.backend.broadcast(tensor, owner)
    return tensor


def _slots(modules: dict[str, nn.Module]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each tensor's full name, and the table and key under which its module holds it."""
    for name, module in modules.items():
        for table in private.tensor_tables(module):
            yield from ((f"{name}.{key}".lstrip("."), table, key) for key, value in table.items() if value is not None)


def _started(template: PreTrainedModel, units: list[_Unit], pool: ThreadPoolExecutor, ahead: int) -> Iterator[Finish]:
    """Start `ahead` units at once, and one more as each is taken, so that later ones reuse the earlier's memory."""
    waiting = iter(units)
    started = deque(_start(template, unit, pool) for unit in islice(waiting, ahead))

    def in_turn() -> Iterator[Finish]:
        while started:
            started.extend(_start(template, unit, pool) for unit in islice(waiting, 1))
            yield started.popleft()

    return in_turn()


def _handed_over(tensors: dict[str, torch.Tensor]) -> Weights:
    for name in list(tensors):
        yield name, tensors.pop(name)


def _start(template: PreTrainedModel, unit: _Unit, pool: ThreadPoolExecutor) -> Finish:
    """Run the architecture's initialiser on one unit, and leave its draws to the pool. The result waits for them."""
    slots = list(_slots(unit.modules))
    empties = [table[key] for _, table, key in slots]
    # A tied head gets a tensor of its own, so that its initialiser does not overwrite the embedding's.
    for (_, table, key), empty in zip(slots, empties, strict=True):
        tensor = torch.empty(empty.shape, dtype=empty.dtype)
        table[key] = nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor
    for module in unit.modules.values():
        private.mark_initialised(module, False)
    torch.default_generator.manual_seed(unit.seed)
    writes = PostponedWrites([table[key].detach() for _, table, key in slots], lambda new: new.fill_(_unset(new)))
    with writes:
        template.initialize_weights()
    made = {}
    for (name, table, key), empty in zip(slots, empties, strict=True):
        made[name], table[key] = table[key].detach(), empty
    doubtful = {name: new for name, new in made.items() if not (new.is_floating_point() and writes.is_overwritten(new))}
    needed = {name: made[name] for name in unit.tensors}
    drawing = pool.submit(writes.remainder([*needed.values(), *doubtful.values()]))

    def finish() -> dict[str, torch.Tensor]:
        drawing.result()
        for name, new in doubtful.items():
            if new.is_meta or (new.numel() and (new.max().isnan() or new.max() == _unset(new))):
                raise IncompleteInitialisation(name)
        return needed

    return finish


def _unset(tensor: torch.Tensor) -> float:
    if tensor.is_floating_point():
        return torch.nan
    return 0 if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max
