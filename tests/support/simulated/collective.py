"""A collective that refuses what legacy oneCCL refuses and hands the rest to gloo, and its variants."""

import threading

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.support.simulated.memory import as_host

_REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX)


def _finished(tensors):
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


class Strict(dist.ProcessGroup):
    """Any collective that is not defined here, such as allgather_coalesced or an any-source receive, raises."""

    NAME = "ccl"

    def __init__(self, device_type, store, rank, size, timeout):
        super().__init__(rank, size)
        self._device_type, self._gloo = device_type, dist.ProcessGroupGloo(store, rank, size, timeout)

    @classmethod
    def register(cls, device_type):
        dist.Backend.register_backend(cls.NAME, lambda *args: cls(device_type, *args), devices=[device_type])

    def getBackendName(self):
        return self.NAME

    if torch.__version__ >= "2.14":  # It asks a group's backend whether sends can be batched.

        def _get_backend(self, device):
            return self._gloo

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _checked(self, tensors):
        for tensor in tensors:
            if tensor.device.type != self._device_type:
                raise RuntimeError(f"ccl got a tensor on {tensor.device}, not on {self._device_type}.")
            if not tensor.is_contiguous():
                raise RuntimeError("ccl got a tensor that is not contiguous.")
            if tensor.dtype == torch.float64:
                raise RuntimeError("ccl got a float64 tensor.")
        return [as_host(tensor) for tensor in tensors]

    def _reduction(self, options):
        reduction = options.reduceOp if options else dist.ReduceOp.SUM
        if not any(reduction == allowed for allowed in _REDUCTIONS):
            raise RuntimeError(f"ccl cannot reduce with {reduction.op.name}.")
        return reduction

    def allreduce(self, tensors, opts=None):
        for tensor in self._checked(tensors):
            self._gloo.allreduce([tensor], self._reduction(opts)).wait()
        return _finished(tensors)

    def broadcast(self, tensors, opts):
        self._gloo.broadcast(self._checked(tensors), opts).wait()
        return _finished(tensors)

    def allgather(self, outputs, inputs, opts=None):
        self._gloo.allgather([self._checked(outputs[0])], self._checked(inputs)).wait()
        return _finished(outputs[0])

    def allgather_into_tensor_coalesced(self, outputs, inputs, opts=None):
        for output, part in zip(self._checked(outputs), self._checked(inputs), strict=True):
            self._gloo.allgather([list(output.view(self.size(), -1))], [part.view(-1)]).wait()
        return _finished(outputs)

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, opts=None):
        for output, whole in zip(self._checked(outputs), self._checked(inputs), strict=True):
            total = whole.clone()
            self._gloo.allreduce([total], self._reduction(opts)).wait()
            output.view(-1).copy_(total.view(self.size(), -1)[self.rank()])
        return _finished(outputs)

    def _allgather_base(self, output, part, opts=None):
        return self.allgather_into_tensor_coalesced([output], [part], opts)

    def _reduce_scatter_base(self, output, whole, opts=None):
        return self.reduce_scatter_tensor_coalesced([output], [whole], opts)

    def alltoall_base(self, output, source, output_sizes, input_sizes, opts=None):
        self._gloo.alltoall_base(*self._checked([output, source]), output_sizes, input_sizes).wait()
        return _finished([output])

    def send(self, tensors, peer, tag=0):
        return self._gloo.send([tensor.clone() for tensor in self._checked(tensors)], peer, tag)

    def recv(self, tensors, peer, tag=0):
        return self._gloo.recv(self._checked(tensors), peer, tag)

    def barrier(self, opts=None):
        return self._gloo.barrier()

    allreduce_coalesced = allreduce
    # The names since torch 2.13.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base


class _Queued(dist.Work):
    def __init__(self, queue, run, tensors):
        super().__init__()
        self._queue, self._run, self._tensors = queue, run, tensors
        queue.append(self)

    def wait(self, timeout=None):
        while self._run:
            first = self._queue.pop(0)
            run, first._run = first._run, None
            run().wait()
        return True

    def get_future(self):
        return _finished(self._tensors).get_future()


class Legacy(Strict):
    """With legacy ccl's timing too. Sums, sends and receives run in turn, each only when something waits for it,
    yet a sum's future is complete as soon as the sum is queued."""

    def __init__(self, *args):
        super().__init__(*args)
        self._queue = []

    def _queued(self, operation, tensors, *args):
        return _Queued(self._queue, lambda: operation(self, tensors, *args), tensors)

    def allreduce(self, tensors, opts=None):
        options = dist.AllreduceOptions()  # `opts` does not outlive the call.
        options.reduceOp = self._reduction(opts)
        return self._queued(Strict.allreduce, tensors, options)

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, opts=None):
        self._reduction(opts)
        return self._queued(Strict.reduce_scatter_tensor_coalesced, outputs, inputs)

    def send(self, tensors, peer, tag=0):
        return self._queued(Strict.send, tensors, peer, tag)

    def recv(self, tensors, peer, tag=0):
        return self._queued(Strict.recv, tensors, peer, tag)

    allreduce_coalesced, reduce_scatter_single_coalesced = allreduce, reduce_scatter_tensor_coalesced


class Wrong(Strict):
    """Divides a bf16 sum on the last rank, and says nothing."""

    NAME = "wrong"

    def allreduce(self, tensors, opts=None):
        work = super().allreduce(tensors, opts)
        if tensors[0].dtype == torch.bfloat16 and self.rank() == self.size() - 1:
            tensors[0] /= self.size()
        return work


class Hanging(Strict):
    """Never returns from a broadcast on any rank, whatever the timeout."""

    NAME = "hanging"

    def broadcast(self, tensors, opts):
        threading.Event().wait()
