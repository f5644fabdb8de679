"""Stands in for a GPU, so that the CUDA back end runs unchanged on a machine without one.

Tensors are on the CPU, or on the meta device, where they have no values. Kernels run in Triton's
interpreter, which here refuses any access outside their arguments. A graph is a list of the ops and
launches that were captured, with the very tensors that they had. New memory is full of NaN.
"""

import contextlib
import gc
import inspect
import os
import weakref
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from foveal.backends.cuda import adapters, gpu
from foveal.parallel import nccl
from foveal.worker import devices
from foveal.worker.worker import Worker

from . import ptx

MIB = 1 << 20
aten = torch.ops.aten


class StandIn:
    def __init__(
        self, device="cpu", total=1 << 30, free=(512 + 280) * MIB, multiprocessors=2, slots=4
    ):
        """The interpreter runs a program for each of the adapters' `slots`, so there are few."""
        self._slots = slots
        self.device, self.free, self.peak = torch.device(device), free, MIB
        self.properties = SimpleNamespace(
            name="stand-in",
            total_memory=total,
            multi_processor_count=multiprocessors,
            major=9,
            minor=0,
        )
        self.launches = Counter()  # By kernel.
        self.variants = set()  # Triton would compile a kernel for each of these.
        self.replays = 0
        self._in_tables = []  # Weak references to the tensors that a kernel finds by their address.
        self.capturing = None
        self._is_trial = False  # Its results are thrown away, so no kernel has to be interpreted.

    @contextlib.contextmanager
    def installed(self):
        cuda = {
            "get_device_properties": lambda *_: self.properties,
            "mem_get_info": lambda *_: (self.free, self.properties.total_memory),
            "max_memory_reserved": lambda *_: self.peak,
            "memory_reserved": lambda *_: 0,
            "stream": lambda *_: self._trial(),
            "current_stream": lambda *_: None,
            "graph": self._capture,
            **dict.fromkeys(
                ["empty_cache", "reset_peak_memory_stats", "synchronize", "graph_pool_handle"],
                lambda *_: None,
            ),
        }
        with contextlib.ExitStack() as stack:

            def patch(owner, name, value):
                stack.enter_context(mock.patch.object(owner, name, value))

            for name, fake in cuda.items():
                patch(torch.cuda, name, _called_as(getattr(torch.cuda, name), fake))
            patch(torch.cuda, "Stream", lambda: SimpleNamespace(wait_stream=lambda _: None))
            patch(torch.cuda, "Event", lambda: SimpleNamespace(record=bool, synchronize=bool))
            patch(torch.cuda, "CUDAGraph", partial(Graph, self))
            patch(gpu.Gpu, "peak_bytes", self._trial()(gpu.Gpu.peak_bytes))
            patch(torch.Tensor, "pin_memory", _pinned)
            # Collecting is slow in a process this large.
            patch(gpu, "gc", SimpleNamespace(**vars(gc) | {"collect": bool}))
            patch(adapters, "SLOTS", self._slots)
            patch(adapters, "table_entry", partial(self._table_entry, adapters.table_entry))
            for module in (gpu, nccl):
                patch(module, "use_device", lambda _: self.device)
            patch(devices, "_obstacle", lambda: None)
            patch(devices, "_gpu_count", lambda: 2)
            patch(distributed, "init_process_group", partial(_gloo, distributed.init_process_group))
            for name in ("all_reduce", "all_gather"):
                patch(distributed, name, partial(self._queue, getattr(distributed, name)))
            if triton.knobs.runtime.interpret:  # Otherwise the kernels are only compiled.
                self._patch_interpreter(patch)

            if self.device.type == "cpu":  # PyTorch has no `out_dtype` there.
                patch(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
            torch._C._set_deterministic_algorithms(True)  # This fills new tensors with NaN.
            stack.callback(torch._C._set_deterministic_algorithms, False)
            yield self

    def launch(self, kernel, arguments, options):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        assert all(x.device == self.device for x in tensors)
        assert all(x.stride(-1) == 1 or x.shape[-1] == 1 for x in tensors)
        assert min(options["grid"]) > 0
        self.launches[kernel.__name__] += 1
        self.variants.add(_variant(kernel, arguments, options))
        if self.device.type == "cpu" and not self._is_trial:
            tensors += [x for reference in self._in_tables if (x := reference()) is not None]
            self._bounds = np.array([_extent(x) for x in tensors], np.uint64).T
            self._set_up = {kernel.fn.__module__}
            with np.errstate(all="ignore"):
                self._interpret(kernel, *arguments, **options)

    def _table_entry(self, entry, *tensors):
        self._in_tables += map(weakref.ref, tensors)
        return entry(*tensors)

    def _patch_interpreter(self, patch):
        kind, builder = interpreter.InterpretedFunction, interpreter.InterpreterBuilder
        self._interpret = kind.run
        patch(kind, "run", lambda kernel, *x, **k: self._queue(self.launch, kernel, x, k))
        # Half its time would go on overflow checks that it never raises, and on setting the
        # language up again for each call within a kernel.
        builder_in_use, call = interpreter.interpreter_builder, kind.__call__
        patch(builder_in_use, "options", replace(builder_in_use.options, sanitize_overflow=False))

        def inner_call(function, *arguments, **keywords):
            if function.fn.__module__ in self._set_up:
                return function.rewrite()(*arguments, **keywords)
            self._set_up.add(function.fn.__module__)
            return call(function, *arguments, **keywords)

        patch(kind, "__call__", inner_call)
        patch(interpreter, "_convert_float", _converted)
        patch(tl, "inline_asm_elementwise", ptx.run_elementwise)
        for name in ("create_masked_load", "create_masked_store"):
            patch(builder, name, self._bounded(getattr(builder, name)))

    def _bounded(self, access):
        names = list(inspect.signature(access).parameters)

        def checked(*arguments):
            pointers, mask = (arguments[names.index(name)].data for name in ("ptrs", "mask"))
            used = pointers[np.broadcast_to(mask, pointers.shape)]
            starts, ends = self._bounds
            if used.size and not ((starts <= used.min()) & (used.max() < ends)).any():
                raise IndexError("a kernel reached outside its tensors")
            return access(*arguments)

        return checked

    def _queue(self, work, *arguments):
        if self.capturing is None:
            return work(*arguments)
        return self.capturing.append(partial(work, *arguments))

    @contextlib.contextmanager
    def _trial(self):
        was, self._is_trial = self._is_trial, True
        try:
            yield
        finally:
            self._is_trial = was

    @contextlib.contextmanager
    def _capture(self, graph, *_, **__):
        assert not gc.isenabled(), "the collector could free a graph during a capture"
        self.capturing = graph.steps
        try:
            with Recording(graph.steps):
                yield
        finally:
            self.capturing = None


class Graph:
    def __init__(self, stand_in):
        self._stand_in, self.steps = stand_in, []

    def replay(self):
        self._stand_in.replays += 1
        for step in self.steps:
            step()


class Recording(TorchDispatchMode):
    def __init__(self, steps):
        super().__init__()
        self._steps = steps

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        assert op is not aten._local_scalar_dense.default, "a graph cannot read a value"
        call = partial(op, *arguments, **keywords or {})
        if op._schema.is_mutable:
            self._steps.append(call)
            return keywords["out"] if keywords and "out" in keywords else arguments[0]
        result = call()
        if not op.is_view:
            self._steps.append(lambda: result.copy_(call()))
        return result


class Traffic(TorchDispatchMode):
    """On the meta device: counts what crosses to the host or waits for it, and forbids the rest."""

    def __init__(self):
        super().__init__()
        self.reads = []  # Their shapes.

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
        places = {x.device.type for x in tensors if x.ndim or x.is_meta}
        if op is aten._to_copy.default and "device" in keywords:
            source, waits = tensors[0], not keywords.get("non_blocking")
            if source.is_meta and keywords["device"].type == "cpu":
                self.reads.append(tuple(source.shape))
                return torch.zeros(source.shape, dtype=source.dtype)
            is_upload = keywords["device"].type == "meta" and not source.is_meta
            assert not is_upload or (hasattr(source, "is_staged") and not waits), "an upload waits"
        elif op is aten.copy_.default and tensors[0].is_meta and not tensors[1].is_meta:
            assert hasattr(tensors[1], "is_staged") and arguments[2:] == (True,), "an upload waits"
        else:
            assert len(places) < 2, f"{op} mixes devices"
        return op(*arguments, **keywords)


class StandInWorker(Worker):
    """A rank whose process has a stand-in of its own."""

    def __init__(self):
        super().__init__()
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self._installed = StandIn().installed()
        self._installed.__enter__()


def _called_as(real, fake):
    """Takes only the arguments that PyTorch's function takes."""
    signature = inspect.signature(real)

    def call(*arguments, **keywords):
        signature.bind(*arguments, **keywords)
        return fake(*arguments, **keywords)

    return call


def _variant(kernel, arguments, options):
    """Triton specializes on types, on constants, and on whether a number is 1 or divides by 16."""

    def kind(x, is_special):
        if isinstance(x, torch.Tensor):
            return x.dtype, is_special and x.storage_offset() * x.itemsize % 16 == 0
        return (x == 1, x % 16 == 0) if isinstance(x, int) and is_special else type(x)

    plain = kernel.kwargs["do_not_specialize"] or ()
    named = zip(kernel.arg_names, arguments, strict=False)
    kinds = [kind(x, name not in plain) for name, each in named for x in tree_leaves(each)]
    return kernel.__name__, *kinds, *((k, v) for k, v in options.items() if k != "grid")


def _converted(values, source, target, _):
    """The interpreter's own conversions round wrongly."""
    types = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    types["fp8e4nv"] = torch.float8_e4m3fn
    raw = torch.from_numpy(np.ascontiguousarray(values).view(np.uint8).copy())
    converted = raw.view(types[source.name]).to(types[target.name])
    return converted.view(torch.uint8).numpy().view(f"u{converted.itemsize}")


def _pinned(tensor):
    copy = tensor.clone()
    copy.is_staged = True
    return copy


def _gloo(init, backend, device_id, **keywords):
    assert backend == "nccl"
    init("gloo", **keywords)


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize * bool(x.numel())
