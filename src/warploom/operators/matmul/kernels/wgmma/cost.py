"""How long a launch takes: the slowest of the tensor cores, the loads and memory, plus its ends.

`fit_costs.py` fits the rates, by calling `time_us` on arrays: so it has no branches.
"""

from dataclasses import dataclass

from warploom.library.roofline import slowest
from warploom.operators.matmul.kernels.wgmma.demands import Demands


@dataclass(frozen=True, slots=True)
class Rates:
    """Times are microseconds, for one of what the name says. The rest are factors."""

    launch: float = 1.64
    wide_cluster_start: float = 0.037
    first_kb: float = 0.00215
    warpgroup_start: float = 0.0231
    early_start: float = 0.102
    lead: float = 0.246
    prefetched_kb: float = 0.00424
    # A step.
    cycles_per_us: float = 1850.0
    shared_cycle: float = 1.11
    promotion: float = 0.797
    promoted_step: float = 0.0466
    scaled_step: float = 0.118
    step: float = 0.0424
    l2_latency: float = 0.377
    memory_latency: float = 0.432
    multicast_latency: float = 0.0138
    received_kb: float = 0.00672
    card_kb: float = 0.00273
    window_kb: float = 0.0188
    card_straddle: float = 4.14e-05
    card_split_sector: float = 0.00342
    card_hot: float = 0.000543
    line: float = 0.000861
    straddle: float = 0.000811
    pixel: float = 0.000111
    blank: float = 0.000388
    cut: float = 0.000804
    padding: float = 0.000332
    paired: float = 0.000414
    thirds: float = 0.0258
    crowding: float = 0.252
    step_sharpness: float = 4.84
    # A tile's ending.
    tile: float = 0.0168
    slot_wait: float = 0.0486
    split_sector: float = 0.00129
    written_kb: float = 0.0214
    staged_kb: float = 0.0804
    direct_kb: float = 0.0523
    conflicted_kb: float = 0.00177
    instruction: float = 0.005
    hidden: float = 0.675
    staggered: float = 0.125
    sharing: float = 0.166
    exchanged_kb: float = 0.039
    stream: float = 7.23
    streamed_kb: float = 0.00409
    finish: float = 1.21
    partials: float = 0.817
    # Memory.
    read: float = 0.946
    written: float = 0.907
    reread: float = 2.5
    unshared: float = 0.221
    short_runs: float = 0.0353
    ragged_read: float = 0.0271
    ragged_written: float = 0.0359
    passing: float = 0.000349
    memory_drag: float = 0.0137
    crossed: float = 0.48
    echoed: float = 0.0266
    memory_sharpness: float = 2.86
    # At the power cap, time is energy.
    tensor_energy: float = 0.576
    shared_energy: float = 0.119
    received_energy: float = 0.000781
    straddle_energy: float = 2.22e-05
    memory_energy: float = 0.0496
    shallow_energy: float = 0.0167
    overlapped_energy: float = 0.0207
    idle_energy: float = 0.413


RATES = Rates()


def time_us(d: Demands, r: Rates = RATES) -> float:
    x, m = d.ending, d.traffic
    memory = r.read * m.read + r.written * m.written + r.reread * m.reread + r.unshared * m.unshared
    memory += r.short_runs * m.short_runs + r.ragged_read * m.ragged_read
    memory += r.ragged_written * m.ragged_written - r.passing * m.passing
    memory += r.crossed * m.crossed + r.echoed * m.echoed

    main, ending = d.steps * _step_us(d, r), _ending_us(d, r) * (1 - r.staggered * d.staggered)
    beside = slowest(main, (main + ending) / 2, sharpness=8) + r.hidden * ending
    beside += r.sharing * main * (d.together - 1)
    each = d.overlapped * beside + (1 - d.overlapped) * (main + ending)
    working = (d.rounds - 1) * each + main
    working = working * (working > 0)  # stream-K may have less than a round, with a long ending
    working = slowest(working + r.memory_drag * memory, memory, sharpness=r.memory_sharpness)

    step = (r.tensor_energy * d.tensor_cycles + r.shared_energy * d.shared_cycles) / d.full_rate
    step += r.received_energy * d.loads.received_kb
    step += r.straddle_energy * d.loads.straddles
    energy = (d.work * step + r.memory_energy * memory) * (1 + r.idle_energy * (1 - d.busy))
    energy *= 1 + r.shallow_energy * (d.loads.stages < 4) - r.overlapped_energy * d.overlapped
    energy += 0.2 * working  # what the card draws at rest
    working = slowest(working, energy, sharpness=24)

    start = r.launch - r.early_start * d.early
    start += r.wide_cluster_start * d.wide_cluster - r.lead * d.lead
    start += r.first_kb * d.loads.fetched_kb + r.warpgroup_start * d.warpgroups
    start -= r.prefetched_kb * d.prefetched_kb
    adding = r.exchanged_kb * x.exchanged_kb * d.rounds
    adding += r.stream * (d.streamed_kb > 0) + r.streamed_kb * d.streamed_kb
    adding += r.finish * d.unfused + r.partials * m.partials
    return start + working * (1 + r.thirds * d.thirds) + ending + adding + d.copies_us


def _step_us(d: Demands, r: Rates) -> float:
    x = d.loads
    multiply = slowest(d.tensor_cycles, r.shared_cycle * d.shared_cycles, sharpness=12)
    multiply /= r.cycles_per_us
    multiply *= 1 + r.promotion * d.promoted / d.warpgroups
    multiply += r.promoted_step * d.promoted + r.scaled_step * d.scaled
    # A stage is empty from its release until its load lands, and one more is still being read.
    from_memory = d.traffic.read / (d.traffic.read + d.work * x.fetched_kb * 0.002)
    latency = r.l2_latency + r.memory_latency * from_memory
    latency += r.multicast_latency * d.multicast**0.5 + multiply
    issue = r.line * x.lines + r.straddle * x.straddles + r.pixel * x.pixels + r.blank * x.blanks
    issue += r.cut * x.cut + r.padding * x.padding
    on_the_sm = slowest(multiply, issue, r.received_kb * x.received_kb, sharpness=r.step_sharpness)
    on_the_card = r.card_kb * x.fetched_kb + r.card_straddle * x.straddles
    on_the_card += r.card_split_sector * x.split_sectors + r.card_hot * x.hot
    on_the_card += r.paired * d.paired * x.fetched_kb
    return slowest(
        on_the_sm * (1 + r.crowding * d.crowded),
        r.step / d.together,
        latency / ((x.stages - 0.9) * d.together),
        on_the_card * d.busy,
        r.window_kb * x.window_kb * d.busy,
        sharpness=r.step_sharpness,
    )


def _ending_us(d: Demands, r: Rates) -> float:
    x = d.ending
    stores = r.written_kb * x.written_kb + r.staged_kb * x.staged_kb + r.direct_kb * x.direct_kb
    stores += r.slot_wait * x.waits + r.split_sector * x.split_sectors
    stores += r.conflicted_kb * x.conflicted_kb
    return r.tile + stores + r.instruction * x.instructions
