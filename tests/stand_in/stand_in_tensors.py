"""A small stand-in card that real tensors can be moved to, written from torch's source and never compared with hardware.

The arithmetic runs on the CPU. A tensor that is moved to "cuda", or computed from one that was, is charged to the card
for as long as its storage lives, and its storage says that it is there. A full card raises torch's own message.
"""

import stand_in_cuda
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

MB = 10**6


def _text(size):
    return f"{size / 2**20:.2f} MiB"


class Card(stand_in_cuda.Card):
    def fragment(self, megabytes):
        """Reserves memory in pieces that can be neither used nor given back."""
        self.reserved += megabytes * MB

    def take(self, size):
        if not any(size <= block < size + stand_in_cuda.BLOCK for block in self.cached):
            self.empty_cache()  # torch would split a larger block, and not waste its rest
        try:
            return super().take(size)
        except torch.OutOfMemoryError:
            pass
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {_text(size)}. GPU 0 has a total capacity of "
            f"{_text(stand_in_cuda.TOTAL)} of which {_text(self.free)} is free. Of the allocated memory "
            f"{_text(self.allocated)} is allocated by PyTorch, and {_text(self.reserved - self.allocated)} is "
            "reserved by PyTorch but unallocated."
        )


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and "block" in vars(value.untyped_storage())


def _charged(tensor):
    storage = tensor.untyped_storage()
    if storage.nbytes() and not _is_on_card(tensor) and not tensor.is_meta:
        with _disable_current_modes():
            storage.block = torch.cuda.stand_in.take(storage.nbytes() / MB)
    return tensor


class _Charging(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if any(map(_is_on_card, tree_leaves((args, kwargs)))):
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor):
                    _charged(each)
        return result


def _copy(tensor):
    with _disable_current_modes():
        return tensor.clone()


def install():
    """It lasts as long as the process, so it is for a kernel of its own."""
    move_module, move, device_of = torch.nn.Module.to, torch.Tensor.to, torch.UntypedStorage.device
    stand_in_cuda.CONTEXT, stand_in_cuda.BLOCK = 4 * MB, 512
    stand_in_cuda.install(1, setattr)

    def to(tensor, *args, **kwargs):
        if not str(kwargs.get("device", args[0] if args else "")).startswith("cuda"):
            return move(tensor, *args, **kwargs)
        return tensor if _is_on_card(tensor) else _charged(_copy(tensor))

    torch.nn.Module.to, torch.Tensor.to = move_module, to
    torch.Tensor.cuda = lambda tensor, device=None: to(tensor, "cuda")
    torch.Tensor.cpu = lambda tensor: _copy(tensor) if _is_on_card(tensor) else tensor
    torch.UntypedStorage.device = property(
        lambda storage: torch.device("cuda:0") if "block" in vars(storage) else device_of.__get__(storage)
    )
    _Charging().__enter__()


def new_card(megabytes):
    stand_in_cuda.TOTAL = megabytes * MB
    torch.cuda.stand_in.cards[:] = [card := Card(0)]
    return card
