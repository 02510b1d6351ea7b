"""Finds a model's repeated blocks: the units that are initialised, checkpointed, compiled and sharded one by one."""

from torch import nn


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the model's outermost module lists that have weights, by name."""
    blocks: dict[str, nn.Module] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        for name, child in module.named_children():
            if not isinstance(module, nn.ModuleList) or isinstance(child, nn.ModuleList | nn.ModuleDict):
                visit(child, f"{prefix}{name}.")
            elif any(parameter.dim() >= 2 for parameter in child.parameters()):
                blocks[prefix + name] = child

    visit(model, "")
    return blocks
