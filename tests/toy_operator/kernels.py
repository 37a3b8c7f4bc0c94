from dataclasses import dataclass

import warploom as wl
from warploom import isa
from warploom.library import Config, Plan, roofline
from warploom.library.launching import step
from warploom.library.settings import read_settings


@dataclass(frozen=True)
class Kernel:
    name = "pick"

    threads: int = 32

    def __call__(self, table, index, picked, sums):
        isa.launch(index.shape[0], threads=self.threads)
        block, length = isa.block_index(), table.shape[1]
        row = wl.let(wl.cast(wl.minimum(wl.maximum(index[block], 0), table.shape[0] - 1), wl.i32))
        total = wl.full((self.threads,), 0.0)
        for turn in wl.loops(turn=wl.ceil_div(length, self.threads)):
            columns = slice(turn * self.threads, turn * self.threads + self.threads)
            part = wl.let(table[row, columns])
            wl.copy(picked[block, columns], part)
            total += part
        whole = wl.sum(total)
        with wl.when(isa.thread_index() == 0):
            sums[block] = whole


class Blocks:
    def candidates(self, problem, gpu, split_k):
        return [Config.of("blocks", threads=threads) for threads in (32, 64, 2048)]

    def estimate(self, problem, config, gpu):
        threads = read_settings(Kernel, config).threads
        if threads > 1024:
            raise wl.Error(f"{threads} threads are too many for a block.")
        return roofline.launch_us(roofline.memory_us(problem.bytes_moved, gpu), 1 / threads)

    def plan(self, problem, config, operands, gpu):
        return Plan((step(read_settings(Kernel, config), **operands),))


FAMILIES = {"blocks": Blocks()}
