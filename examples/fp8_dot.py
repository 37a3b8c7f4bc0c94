"""Why is my FP8 kernel not twice as fast as its float16 twin?

fp8_dot.cu holds a naive dot product in both types. FP8 halves the bytes, but the kernel still
loads one element at a time, and converts each twice. `wl.explain` shows what that costs, with no
profiler, and how `wl.dot` avoids it. With a GPU the times are measured; without, estimated.
"""

from pathlib import Path

import warploom as wl

SOURCE = Path(__file__).with_suffix(".cu")
ROWS, LENGTH = 32768, 4096
THREADS = 256


def naive(name: str, dtype: object) -> object:
    x, out = wl.tensor(dtype, ROWS, LENGTH), wl.tensor(wl.f32, ROWS)
    launch = {"grid": ROWS * 32 // THREADS, "block": THREADS}
    return wl.explain(f"{SOURCE}:{name}", x, x, out, ROWS, LENGTH, **launch)


def main() -> None:
    half, quarter = naive("dot_f16", wl.f16), naive("dot_fp8", wl.e4m3)
    x = wl.tensor(wl.e4m3, ROWS, LENGTH)
    ours = wl.explain(wl.dot, x, x)

    print(f"== The naive FP8 kernel\n\n{quarter}\n")
    print(f"== Naive float16 against naive FP8\n\n{wl.explain(half, quarter)}\n")
    print(f"== Naive FP8 against wl.dot\n\n{wl.explain(quarter, ours)}\n")
    how = "estimated" if ours.measured_us is None else "measured"
    print(f"== Speed against naive float16, {how}\n")
    for label, one in [("naive float16", half), ("naive FP8", quarter), ("wl.dot, FP8", ours)]:
        us, speed = one.measured_us or one.estimated_us, wl.explain(half, one).ratio
        print(f"{label:15}{us:7.1f} us  {speed:.2f} times  first cause: {one.causes[0]}")


if __name__ == "__main__":
    main()
