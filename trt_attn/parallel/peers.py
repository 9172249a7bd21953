"""All that touches `torch.distributed`: agreeing on a call, and moving tensors.

Nothing here passes a timeout, so the group's own applies. On NCCL, a `wait` without a timeout only orders the current
stream after the transfer, which lets the host run ahead. With a timeout, `wait` would block the host.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from trt_attn.errors import InputError, RequirementError
from trt_attn.ops import dtypes

_MESSAGE_BYTES = 2048  # A longer message takes a second round.

CallInfo = Mapping[str, Any]  # in JSON's types


class CommunicationError(RequirementError):
    """A collective or a transfer failed, and the group cannot be used again."""


def summary(x: Tensor) -> str:
    return f"{dtypes.name_of(x.dtype)} {list(x.shape)}"


@dataclass
class Transfer:
    """Sends and receives under way. It keeps their memory alive until they end.

    As a context manager it waits for them on an error too, which keeps the group in step if all ranks raise.
    """

    works: list[Any]
    sent: list[Tensor]
    received: list[Tensor]

    def wait(self) -> list[Tensor]:
        with _reporting_loss():
            for work in self.works:
                work.wait()
        received = self.received
        self.works, self.sent, self.received = [], [], []
        return received

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, CommunicationError):
            with suppress(CommunicationError):
                self.wait()


class Peers:
    """A process group, as one of its ranks sees it."""

    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RequirementError(
                "There is no process group. Start the script with torchrun, and call "
                "torch.distributed.init_process_group() first."
            )
        self.group = dist.group.WORLD if group is None else group
        if not isinstance(self.group, dist.ProcessGroup):
            raise InputError(
                f"group is {group!r}, expected a process group that this rank belongs to. "
                "For a DeviceMesh, pass mesh.get_group(name)."
            )
        self.rank, self.size = self.group.rank(), self.group.size()
        self.backends = dict(entry.split(":") for entry in dist.get_backend_config(self.group).split(","))

    def check_device(self, device: torch.device) -> None:
        backend = self.backends.get(device.type)
        wanted = "nccl" if device.type == "cuda" else "gloo"
        # gloo lists CUDA among its devices, but would read a point-to-point message from it as host memory.
        if self.size > 1 and (backend is None or (backend, wanted) == ("gloo", "nccl")):
            raise InputError(
                f"The tensors are on {device}, which needs {wanted}, but the group's backend is "
                f"{' and '.join(dict.fromkeys(self.backends.values()))}. Move them, or create the group with {wanted}."
            )

    def agree(self, call: str, like: object, describe: Callable[[], tuple[CallInfo, Any]]) -> list[Any]:
        """Raise on every rank unless all make the same call, and all pass their own checks.

        `describe` runs this rank's checks. It returns what must be equal on all ranks, and a value that may differ.
        Returns those values by rank. `like` is an argument that should be a tensor on this rank's device.
        """
        try:
            info, local_value = describe()
        except Exception as error:
            self._all_gather_json({"error": str(error)}, like)
            raise
        messages = self._all_gather_json({"facts": {"the call": call, **info}, "own": local_value}, like)
        for rank, message in enumerate(messages):
            if "error" in message:
                raise InputError(f"{call} was refused on rank {rank}: {message['error']}")
        for name in dict.fromkeys(name for message in messages for name in message["facts"]):
            holders: dict[str, list[str]] = {}
            for rank, message in enumerate(messages):
                holders.setdefault(str(message["facts"].get(name)), []).append(str(rank))
            if len(holders) > 1:
                values = "; ".join(f"{value} on rank {', '.join(ranks)}" for value, ranks in holders.items())
                raise InputError(f"{call}: the ranks disagree on {name} ({values}). Make it the same on every rank.")
        return [message["own"] for message in messages]

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, by rank. All must have the same shape."""
        if self.size == 1 or not x.numel():
            return [x] * self.size
        by_rank = list(x.new_empty(self.size, *x.shape))
        with _reporting_loss():
            dist.all_gather(list(map(_bytes, by_rank)), _bytes(x), self.group)
        return by_rank

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's `x`. Every rank must pass the same shape."""
        first = x.clone(memory_format=torch.contiguous_format)
        if self.size > 1 and x.numel():
            with _reporting_loss():
                dist.broadcast(_bytes(first), group=self.group, group_src=0)
        return first

    def mean(self, x: Tensor) -> Tensor:
        """The mean of the ranks' `x`, summed in fp32. All must have the same shape."""
        total = x.to(torch.promote_types(x.dtype, torch.float32), copy=True, memory_format=torch.contiguous_format)
        if self.size > 1 and x.numel():
            with _reporting_loss():
                dist.all_reduce(total, group=self.group)
        return total.div_(self.size).to(x.dtype)

    def post(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Sequence[int]]]) -> Transfer:
        """Start sending each (rank, tensor) and receiving each (rank, shape), in the dtype of the first tensor sent.

        Messages between two ranks match in order. Every rank must post the same number of times, since NCCL runs
        each batch as one kernel, after the one before.
        """
        like = sends[0][1]
        to_self = (x for rank, x in sends if rank == self.rank)
        received = [next(to_self) if rank == self.rank else like.new_empty(shape) for rank, shape in receives]
        messages = [(dist.irecv, rank, x) for (rank, _), x in zip(receives, received, strict=True)]
        messages += [(dist.isend, rank, x) for rank, x in sends]  # type: ignore[misc]
        # An empty tensor travels as one element, since NCCL needs every rank in the first batch of a group.
        batch = [
            dist.P2POp(way, x.contiguous() if x.numel() else x.new_zeros(1), group=self.group, group_peer=rank)
            for way, rank, x in messages
            if rank != self.rank
        ]
        with _reporting_loss():
            return Transfer(dist.batch_isend_irecv(batch), [operation.tensor for operation in batch], received)

    def _all_gather_json(self, message: CallInfo, like: object) -> list[Any]:
        """Every rank's message. Uses host memory if the group can, since reading GPU memory makes the host wait."""
        on_gpu = like.device if isinstance(like, Tensor) and like.is_cuda else next(iter(self.backends))
        device = "cpu" if "cpu" in self.backends else on_gpu
        text = json.dumps(message).encode()
        room = _MESSAGE_BYTES
        while True:
            padded = bytearray(len(text).to_bytes(8) + text[:room].ljust(room))
            rows = torch.stack(self.all_gather(torch.frombuffer(padded, dtype=torch.uint8).to(device))).cpu().numpy()
            longest = max(int.from_bytes(row[:8].tobytes()) for row in rows)
            if longest <= room:
                return [json.loads(row[8:].tobytes()) for row in rows]
            room = longest


def _bytes(x: Tensor) -> Tensor:
    """`x` as bytes, since the backends lack some dtypes. The result is a view if `x` is contiguous."""
    return x.contiguous().view(-1).view(torch.uint8)


@contextmanager
def _reporting_loss() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise CommunicationError(
            f"Rank {dist.get_rank()} lost contact with its group ({cause}). Another rank has died, or did not make "
            "the same call within the group's timeout; see its log, and start the job again."
        ) from error
