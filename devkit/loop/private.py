"""The private names of torch that checkpoints need. tests/loop/test_private.py checks each."""

from torch.distributed.checkpoint.filesystem import _StoragePrefix

# What torch.distributed.checkpoint pickles into its index, beside its public records.
INDEX_RECORDS = {
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
}


def file_prefix(label: str) -> object:
    """The `storage_data` of a save plan, which names a rank's file."""
    return _StoragePrefix(f"__{label}_")


def has_optimizer_hooks(optimizer: object) -> bool:
    """Whether `torch.optim.Optimizer.__init__` has run on it. A wrapper may inherit from that class and not call it."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def has_scheduler(optimizer: object) -> bool:
    """Whether one of torch's learning-rate schedulers has been made for it."""
    return hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")
