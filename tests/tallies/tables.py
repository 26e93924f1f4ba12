"""Six unequal hospitals' files, with a rare illness."""

import numpy as np

ROWS = (2400, 1500, 900, 600, 400, 200)
COLUMNS = {
    "label": "outcome",
    "classes": ["well", "ill"],
    "numbers": ["age", "weight", "marker", "year"],
    "categories": {"Blood-Group": ["A", "B", "O"]},
}


def write_sites(folder, rows=ROWS, base=-4.8, in_pounds=None):
    """Writes `client0.csv` and so on, and returns their paths."""
    rng, paths = np.random.default_rng(0), []
    for site, count in enumerate(rows):
        age, weight = rng.normal(55 + 2 * site, 14, count), rng.normal(77, 15, count)
        marker, group = rng.lognormal(0, 0.5, count), rng.choice(["A", "B", "O"], count)
        risk = base + 0.07 * (age - 60) + 1.2 * (marker - 1) + 0.8 * (group == "B") + 0.1 * site
        ill = rng.random(count) < 1 / (1 + np.exp(-risk))
        weight *= 2.2046 if site == in_pounds else 1
        lines = ["patient_id,age,weight,marker,year,Blood-Group,outcome"]
        for row in range(count):
            measured = "" if site == 2 and row % 9 == 0 else f"{marker[row]:.3f}"
            lines.append(
                f"{site}-{row:05},{age[row]:.0f},{weight[row]:.1f},{measured},"
                f"{2010 + rng.integers(11)},{group[row]},{'ill' if ill[row] else 'well'}"
            )
        paths.append(folder / f"client{site}.csv")
        paths[-1].write_text("\n".join(lines) + "\n")
    return paths
