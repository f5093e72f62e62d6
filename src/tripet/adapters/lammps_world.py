"""The MPI ranks of one LAMMPS instance, and the torch process group that is formed over them."""

import os
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
import torch.distributed as dist

from tripet.adapters.shared import as_potential
from tripet.engine.potential import Model, Potential
from tripet.engine.ranks import join_ranks, take_device
from tripet.errors import InputError, OutOfMemoryError, StructureError

if TYPE_CHECKING:
    from lammps import lammps

T = TypeVar("T")


class World:
    """One rank alone needs no mpi4py."""

    def __init__(self, lmp: "lammps") -> None:
        self.lmp, self.rank, self.size = lmp, lmp.extract_setting("world_rank"), lmp.extract_setting("world_size")
        self._mpi = lmp.get_mpi_comm() if self.size > 1 else None
        if self.size > 1 and self._mpi is None:
            raise InputError("LAMMPS on several ranks needs mpi4py, built for the same MPI library")

    def from_first(self, value: T) -> T:
        return value if self._mpi is None else self._mpi.bcast(value)

    def gather(self, rows: np.ndarray) -> tuple[np.ndarray, slice]:
        """All ranks' rows, and where this rank's are among them."""
        if self._mpi is None:
            return rows, slice(None)
        counts = np.array(self._mpi.allgather(len(rows)))
        gathered, first = np.empty((counts.sum(), rows.shape[1])), counts[: self.rank].sum()
        self._mpi.Allgatherv(rows, (gathered, counts * rows.shape[1]))
        return gathered, slice(first, first + len(rows))

    def load(self, model: Potential | Model, options: dict[str, Any]) -> Potential:
        """A potential that these ranks share, each on a GPU of its own. One that is loaded already stays as it is."""
        if self.lmp.extract_setting("universe_size") > 1 and not isinstance(model, Potential):
            self._join(options.get("device"))
            options = options | {"distributed": self.size > 1}
        return as_potential(model, options)

    def abort(self, error: BaseException) -> NoReturn:
        """End every rank's process. The others may be waiting for this one, so nothing gentler would reach them."""
        if not isinstance(error, InputError | OutOfMemoryError | OSError):
            traceback.print_exception(error)
        # Not through LAMMPS's own `error`, which shuts Python down under its caller and crashes.
        self.lmp.flush_buffers()
        message = error.reason if isinstance(error, StructureError) else error
        print(f"ERROR on rank {self.rank}: tripet: {message}", file=sys.stderr, flush=True)
        if self._mpi is not None:
            self._mpi.Abort(1)
        os._exit(1)

    def _join(self, device: Any) -> None:
        host = socket.gethostname()
        hosts = [host] if self._mpi is None else self._mpi.allgather(host)
        # The ranks of earlier partitions, as `lmp -partition` makes them, take the earlier GPUs.
        earlier = self.lmp.extract_setting("universe_rank") - self.rank
        os.environ["LOCAL_RANK"] = str(earlier + hosts[: self.rank].count(host))
        if self._mpi is None:
            take_device(device)
        elif not dist.is_initialized():
            join_ranks(device, (self._meeting_place(hosts), self.rank, self.size))
        elif dist.get_world_size() != self.size:
            raise InputError(f"LAMMPS has {self.size} ranks, but torch's process group has {dist.get_world_size()}")

    def _meeting_place(self, hosts: list[str]) -> dist.Store:
        """On one machine nothing listens beyond the loopback interface."""
        address, interface = hosts[0], ""
        if len(set(hosts)) == 1:
            address = interface = "127.0.0.1"
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, socket.if_indextoname(1))
        if self.rank:
            return dist.TCPStore(address, self.from_first(0), self.size)
        listener = socket.create_server((interface, 0))
        port = self.from_first(listener.getsockname()[1])
        return dist.TCPStore(address, port, self.size, is_master=True, master_listen_fd=listener.detach())
