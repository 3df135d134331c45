"""The rejection rates of ``permdisp`` at 0.05, as a table: ``python -m bench.permdisp_level``."""

import sys

from tests.dispersion_designs import DESIGNS, simulate_rejection_rate


def main():
    simulation_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print("| Group sizes | Data | Features | Shift | Spread | Centroids | Medians |")
    print("|---" * 7 + "|")
    for design in DESIGNS:
        cells = " + ".join(map(str, design.sizes)), *design[1:]
        for center in "centroid", "median":
            cells += (f"{simulate_rejection_rate(design, simulation_count, center):.1%}",)
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
