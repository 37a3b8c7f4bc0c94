"""How long a launch takes: the slowest of the tensor cores, the loads and memory, plus its ends.

benchmarks/fit_costs.py fits the rates, by calling `time_us` on arrays: so it has no branches.
"""

from dataclasses import dataclass

from warploom.kernels.wgmma.demands import Demands


@dataclass(frozen=True, slots=True)
class Rates:
    """Times are microseconds, for one of what the name says. The rest are factors."""

    launch: float = 1.68
    cluster_start: float = 0.000704
    wide_cluster_start: float = 0.169
    early_start: float = 0.12
    lead: float = 0.211
    prefetch: float = 0.00137
    # A step.
    cycles_per_us: float = 2210.0
    shared_cycle: float = 1.18
    lone_consumer: float = 0.000571
    promotion: float = 1.01
    step: float = 0.0589
    l2_latency: float = 0.0391
    memory_latency: float = 0.547
    multicast_latency: float = 0.0144
    received_kb: float = 0.0053
    card_kb: float = 0.00171
    card_straddle: float = 0.000791
    card_split_sector: float = 0.00315
    card_hot: float = 0.000344
    line: float = 0.000625
    straddle: float = 0.000421
    pixel: float = 0.000261
    blank: float = 0.000408
    crowding: float = 0.544
    step_sharpness: float = 2.95
    # A tile's ending.
    tile: float = 0.0497
    chunk: float = 0.000261
    slot_wait: float = 0.0114
    stored_line: float = 8.01e-05
    split_sector: float = 0.00105
    written_kb: float = 0.0162
    staged_kb: float = 0.0804
    direct_kb: float = 0.0619
    transposed_kb: float = 3.67e-05
    instruction: float = 0.005
    hidden: float = 0.793
    sharing: float = 0.223
    exchange: float = 0.000277
    exchanged_kb: float = 0.0294
    stream: float = 0.481
    streamed_kb: float = 0.0371
    finish: float = 1.74
    partials: float = 0.509
    # Memory.
    read: float = 0.948
    written: float = 0.894
    reread: float = 3.38
    short_runs: float = 0.0207
    ragged_read: float = 0.0827
    ragged_written: float = 0.439
    passing: float = 0.000581
    memory_drag: float = 0.0366
    crossed: float = 0.156
    echoed: float = 0.262
    memory_sharpness: float = 2.31
    # At the power cap, time is energy. A short launch does not reach the cap.
    tensor_energy: float = 0.642
    shared_energy: float = 0.0779
    fetched_energy: float = 4.21e-05
    received_energy: float = 0.000473
    straddle_energy: float = 0.000133
    memory_energy: float = 0.0135
    idle_energy: float = 0.427
    static_energy: float = 0.227
    cap_onset: float = 0.0339


RATES = Rates()


def time_us(d: Demands, r: Rates = RATES) -> float:
    x, m = d.ending, d.traffic
    memory = r.read * m.read + r.written * m.written + r.reread * m.reread
    memory += r.short_runs * m.short_runs + r.ragged_read * m.ragged_read
    memory += r.ragged_written * m.ragged_written - r.passing * m.passing
    memory += r.crossed * m.crossed + r.echoed * m.echoed

    main, ending = d.steps * _step_us(d, r), _ending_us(d, r)
    beside = _slowest(8, main, (main + ending) / 2) + r.hidden * ending
    beside += r.sharing * main * (d.together - 1)
    each = d.overlapped * beside + (1 - d.overlapped) * (main + ending)
    working = (d.rounds - 1) * each + main
    working = _slowest(r.memory_sharpness, working + r.memory_drag * memory, memory)

    step = (r.tensor_energy * d.tensor_cycles + r.shared_energy * d.shared_cycles) / d.full_rate
    step += r.fetched_energy * d.loads.fetched_kb + r.received_energy * d.loads.received_kb
    step += r.straddle_energy * d.loads.straddles
    energy = (d.work * step + r.memory_energy * memory) * (1 + r.idle_energy * (1 - d.busy))
    energy += r.static_energy * working
    working = _slowest(24, working, energy * energy / (energy + r.cap_onset))

    start = r.launch + r.cluster_start * d.cluster - r.early_start * d.early
    start += r.wide_cluster_start * d.wide_cluster - r.lead * d.lead
    start -= r.prefetch * d.prefetch * memory / working
    adding = (r.exchange * x.ways + r.exchanged_kb * x.exchanged_kb) * d.rounds
    adding += r.stream * (d.streamed_kb > 0) + r.streamed_kb * d.streamed_kb
    adding += r.finish * d.unfused + r.partials * m.partials
    return start + working + ending + adding + d.copies_us


def _step_us(d: Demands, r: Rates) -> float:
    x = d.loads
    multiply = _slowest(12, d.tensor_cycles, r.shared_cycle * d.shared_cycles) / r.cycles_per_us
    multiply *= 1 + r.lone_consumer * (d.warpgroups == 1) + r.promotion * d.promoted / d.warpgroups
    # A stage is empty from its release until its load lands, and one more is still being read.
    from_memory = d.traffic.read / (d.traffic.read + d.work * x.fetched_kb * 0.002)
    latency = r.l2_latency + r.memory_latency * from_memory
    latency += r.multicast_latency * d.multicast**0.5 + multiply
    issue = r.line * x.lines + r.straddle * x.straddles + r.pixel * x.pixels + r.blank * x.blanks
    on_the_sm = _slowest(r.step_sharpness, multiply, issue, r.received_kb * x.received_kb)
    on_the_card = r.card_kb * x.fetched_kb + r.card_straddle * x.straddles
    on_the_card += r.card_split_sector * x.split_sectors + r.card_hot * x.hot
    return _slowest(
        r.step_sharpness,
        on_the_sm * (1 + r.crowding * d.crowded),
        r.step / d.together,
        latency / ((x.stages - 0.9) * d.together),
        on_the_card * d.busy,
    )


def _ending_us(d: Demands, r: Rates) -> float:
    x = d.ending
    return (
        r.tile + r.chunk * x.chunks + r.slot_wait * x.waits + r.stored_line * x.lines
        + r.split_sector * x.split_sectors + r.written_kb * x.written_kb
        + r.staged_kb * x.staged_kb + r.direct_kb * x.direct_kb
        + r.transposed_kb * x.transposed_kb + r.instruction * x.instructions
    )  # fmt: skip


def _slowest(sharpness: float, *times: float) -> float:
    """A little more than the largest, since parts that are nearly full delay each other."""
    total = sum(times)
    return total * sum((time / total) ** sharpness for time in times) ** (1 / sharpness)
