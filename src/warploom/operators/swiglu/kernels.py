"""The wgmma kernel, with stores that send each chunk of the accumulator out more than once."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array
from warploom.library import Config, Gpu, Plan, Strided
from warploom.library.launching import Sized
from warploom.operators.matmul.kernels import wgmma
from warploom.operators.matmul.kernels.canonical import canonical_form
from warploom.operators.matmul.kernels.wgmma.kernel import WgmmaKernel
from warploom.operators.matmul.kernels.wgmma.launches import launch_of, plan_of, settings_of
from warploom.operators.swiglu.problem import Swiglu
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.mainloop import fragment
from warploom.tile.spec import ROWS, Chunk, GemmSpec
from warploom.tile.stores import Stores


class _Operands(NamedTuple):
    """`value` is written in the forward pass, and read in the backward one."""

    d: Any
    z: Any
    value: Any
    c: Any = None


class _ForwardSpec(GemmSpec):
    planes = 3


class _ForwardStores(Stores):
    def __init__(self, spec: GemmSpec, operands: _Operands) -> None:
        super().__init__(spec, EpilogueOperands(operands.d, operands.z, operands.c))
        self.value = operands.value

    def store_chunk(self, accumulator: Array, chunk: Chunk, turn: int) -> None:
        for plane, (row, column) in enumerate(self.spec.parts_of(chunk)):
            part = accumulator[row : row + ROWS, column : column + chunk.width]
            self._send(part, (self.z, self.value)[plane], chunk, 3 * turn + plane)
        outputs = self.epilogue.apply(self.consumer, accumulator, chunk, None)
        self._send(outputs, self.d, chunk, 3 * turn + 2)


class _BackwardSpec(GemmSpec):
    @property
    def chunks(self) -> tuple[Chunk, ...]:
        """Each comes twice: with the gate as its C, and then with the value."""
        return tuple(chunk for chunk in super().chunks for _ in range(2))


class _BackwardStores(_ForwardStores):
    def c_of(self, number: int) -> Array:
        return self.value if number % 2 else self.c

    def store_chunk(self, accumulator: Array, chunk: Chunk, turn: int) -> None:
        saved = self._staged_c(chunk, turn)
        sums = accumulator[chunk.row : chunk.row + ROWS, chunk.column : chunk.column + chunk.width]
        outputs = fragment(self.d.dtype, ROWS, chunk.width, "outputs")
        for i, j in isa.elements(sums):
            x = lang.let(lang.cast(saved(i, j), f32), "saved")
            if turn % 2:
                outputs[i, j] = sums[i, j] * x
            else:  # the sums become the gate's gradient, but for the value
                outputs[i, j] = sums[i, j] * Epilogue(self.d.dtype, "silu")(x)
                sums[i, j] = self.spec.output.epilogue(sums[i, j], c=x)
        self._send(outputs, self.d if turn % 2 else self.z, chunk, turn)


@dataclass(frozen=True, slots=True)
class _ForwardKernel(WgmmaKernel):
    name: ClassVar[str] = "swiglu_gemm"
    stores: ClassVar[Any] = _ForwardStores


@dataclass(frozen=True, slots=True)
class _BackwardKernel(WgmmaKernel):
    name: ClassVar[str] = "swiglu_gradient_gemm"
    stores: ClassVar[Any] = _BackwardStores


class _Wgmma:
    def candidates(self, problem: Swiglu, gpu: Gpu, split_k: int) -> list[Config]:
        wgmma.require_hopper(gpu)
        # The consumers take turns, so that one multiplies during the other's long epilogue.
        tiles = [(128, 5)] if problem.backward else [(128, 5), (192, 4)]
        shared = {"tile_m": 128, "pingpong": True, "cluster_m": 2}
        return [Config.of("wgmma", tile_n=n, stages=stages, **shared) for n, stages in tiles]

    def estimate(self, problem: Swiglu, config: Config, gpu: Gpu) -> float:
        s = settings_of(config)
        form = canonical_form(problem.product, problem.product.operands(), "")
        spec = launch_of(problem.product, form, s, gpu).spec
        if s.swap or s.split_k > 1 or s.stream_k or s.scheduled or spec.route != "tma":
            raise Error("SwiGLU's stores take whole tiles, the usual way round, by TMA.")
        return wgmma.estimate(problem.product, config, gpu)

    def plan(
        self, problem: Swiglu, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        product = {name: x for name, x in operands.items() if name not in ("z", "z1", "c1")}
        form = canonical_form(problem.product, product, "")
        launch = launch_of(problem.product, form, settings_of(config), gpu)
        spec, kernel = (
            (_BackwardSpec, _BackwardKernel) if problem.backward else (_ForwardSpec, _ForwardKernel)
        )
        launch = replace(launch, spec=spec(*(getattr(launch.spec, f.name) for f in fields(spec))))
        names = ("d", "z", "c1", "c") if problem.backward else ("d", "z", "z1")
        out = _Operands(*(Sized(operands[name], ("out_batches", "M", "N"), 2) for name in names))
        return plan_of(problem.product, product, form, launch, gpu, kernel, out=out)


FAMILIES = {"wgmma": _Wgmma()}
