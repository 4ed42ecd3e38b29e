"""Repeats the fit of the time that a sequence costs in each step without asynchronous scheduling.

The rule: the multiple of 5 µs at which the Llama benchmarks' median TPOT error is nearest to zero, with no other
overhead.
"""

import cascade
from cascade.profiles import deployment
from cascade.runs.points import SHIPPED

CANDIDATES_US = range(0, 55, 5)


def main() -> None:
    shipped_us, bias = round(deployment.SEQUENCE_OVERHEAD_S * 1e6), {}
    print("µs   TPOT: median signed, median, p90")
    for us in CANDIDATES_US:
        deployment.SEQUENCE_OVERHEAD_S = us * 1e-6
        (points,) = cascade.validate(
            SHIPPED[0], progress=False, serving_overheads=False, async_scheduling=False
        ).summary
        bias[us] = points["tpot_median_signed_error"]
        sizes = (f"{points[f'tpot_{rank}_absolute_error']:.1%}" for rank in ("median", "p90"))
        print(f"{us:>2}   {bias[us]:+.2%}", *sizes, sep="   ", flush=True)
    print(f"The rule gives {min(bias, key=lambda us: abs(bias[us]))} µs. The package has {shipped_us} µs.")


if __name__ == "__main__":
    main()
