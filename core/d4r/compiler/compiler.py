"""Makes executables for one target."""

import math
from collections.abc import Callable
from functools import cache

from d4r.compiler.code import CodeSource
from d4r.compiler.link import link
from d4r.compiler.plan import IoTypes, Plan, Precision
from d4r.compiler.planner import make_plan
from d4r.compiler.signature import Signature
from d4r.compiler.tiler import Tiler
from d4r.compiler.tiling import Limits, Tiling
from d4r.executable import Executable
from d4r.graph import Graph, Op
from d4r_shaders import Target


class Compiler:
    """The same arguments always give the same executable. Plans are kept, since they serve every size."""

    def __init__(self, target: Target, code: CodeSource, exact: bool = False) -> None:
        self.target, self.code, self.exact = target, code, exact
        self._tiler: Callable[[Plan], Tiler] = cache(lambda plan: Tiler(plan.graph, plan.stages))
        self._plan: Callable[[Graph, Precision, IoTypes, frozenset[Op]], Plan] = cache(
            lambda graph, precision, io, wide: make_plan(graph, target, precision, io, code.pick, wide, exact)
        )

    def plan(
        self, graph: Graph, precision: Precision, io: IoTypes, wide: frozenset[Op] = frozenset()
    ) -> Plan:
        plan = self._plan(graph, precision, io, wide)
        for kernel in plan.kernels.values():  # A device that is still opening has all this time to do so.
            self.code.shader(kernel)
        return plan

    def compile(
        self,
        plan: Plan,
        signature: Signature,
        limits: Limits,
        tile: int | None = None,
        host_bytes: float = math.inf,
        like: Executable | None = None,
    ) -> Executable:
        """Cut the frame as little as the limits allow, and into tiles of at most `tile` pixels a side.

        A temporal frame keeps the buffers of `like`, an executable for the same arrays at another size.
        """

        def build(tiling: Tiling) -> tuple[Executable, Limits]:
            executable = link(plan, signature, tiling, self.target, self.code.shader, limits.flops, like)
            dispatches = [
                each for segment in executable.segments for batch in segment.batches for each in batch
            ]
            return executable, Limits(
                memory=executable.device_bytes,
                buffer=max(each.size for each in executable.buffers),
                grid=max(max(each.grid) for each in dispatches),
                flops=max(each.flops for each in dispatches),
            )

        return self._tiler(plan).fit(
            signature, limits, tile, build, fixed_bytes=len(plan.weights[0]), host_bytes=host_bytes
        )
